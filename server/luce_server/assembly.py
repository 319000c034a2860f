"""Loads what a launch names, and puts the service together from it."""

import logging

from luce_server.launch import Launch
from luce_server.local_target import LocalTarget
from luce_server.service import Service
from luce_server.target import Target
from luce_server.upstream import Upstream
from pflash.compression.drafting import Drafting
from pflash.compression.pipeline import Pipeline
from pflash.compression.placement import PlacedScorer
from pflash.compression.saved_views import view_shelf
from pflash.compression.views.store import ViewStore
from pflash.config.settings import Settings
from pflash.planning.plan import Plan
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk
from pflash.runtime.fair_lock import FairLock

log = logging.getLogger(__name__)


def open_service(model: str | None, settings: Settings) -> Service:
    launch = Launch.of(model, settings)
    renderer = Renderer(ChatTemplate.of(launch.model, settings.chat_template_file), launch.model.tokenizer)
    devices, plan = _planned_devices(launch)
    disk, preparing = _open_disk(settings), FairLock()

    scorer, shelf, trace = None, None, None
    if launch.drafter:  # first, since it may have to leave the device before the target fits
        drafting = Drafting.open(launch.drafter, renderer, devices["drafter"], settings, launch.assets)
        scorer, trace = (
            PlacedScorer(drafting.scorer, devices["drafter"], plan.choices, settings, preparing),
            drafting.trace,
        )
        shelf = view_shelf(disk, launch.model, launch.drafter, renderer.template, settings) if disk else None

    target: Target
    if settings.upstream:
        target = Upstream(settings.upstream, settings)
    else:
        target = LocalTarget(launch, renderer, devices, plan, disk)
        if scorer:
            scorer.park_target = target.engine.parked
    pipeline = Pipeline(renderer, scorer, ViewStore(shelf), target.restorable, trace)
    return Service(launch, plan, devices, renderer, pipeline, scorer, target, disk, preparing)


def _planned_devices(launch: Launch) -> tuple[dict[str, Device], Plan]:
    devices = launch.open_devices()
    plan = launch.plan(devices)
    log.info("plan: %s", "; ".join([plan.summary(), *plan.device_lines()]))
    launch.prove_cards(devices)
    for role, limit in plan.limits.items() if devices["target"].is_gpu or launch.settings.memory_limit else ():
        devices[role].backend.set_limit(limit)
    return devices, plan


def _open_disk(settings: Settings) -> Disk | None:
    if settings.disk_folder is None:
        return None
    return Disk(settings.disk_folder, settings.disk_megabytes * 10**6, settings.disk_hours * 3600)
