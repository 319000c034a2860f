"""Loads what a launch names, and puts the service together from it."""

import logging
import os
from collections.abc import Callable, Mapping

from luce_server.catch_up import CatchUp
from luce_server.launch import Launch
from luce_server.local_target import LocalTarget
from luce_server.service import Service
from luce_server.target import Target
from luce_server.upstream.counting import counting_renderer
from luce_server.upstream.target import UpstreamTarget
from luce_server.vectors import ServedEncoder
from pflash.compression.drafter import Drafter
from pflash.compression.pipeline import Pipeline
from pflash.compression.placement import PlacedScorer, Residency
from pflash.compression.saved_views import view_shelf
from pflash.compression.views.apart import side_processes
from pflash.compression.views.store import ViewStore
from pflash.config.settings import Settings
from pflash.engine.engine import Engine
from pflash.engine.scheduler import Scheduler
from pflash.engine.speculation.draft_model import DraftModel
from pflash.planning.plan import Plan
from pflash.prompt.image_reader import ImageReader
from pflash.prompt.renderer import Renderer
from pflash.prompt.template import ChatTemplate
from pflash.runtime.blas import use_one_blas_thread
from pflash.runtime.devices import Device
from pflash.runtime.disk import Disk, Shelf

log = logging.getLogger(__name__)


def open_service(model: str | None, settings: Settings, make_pipeline: Callable[..., Pipeline] = Pipeline) -> Service:
    launch = Launch.of(model, settings)
    if settings.upstream:
        renderer, efforts = counting_renderer(launch)
    else:
        renderer = Renderer(ChatTemplate.of(launch.model, settings.chat_template_file), launch.model.tokenizer)
    launch, devices, plan = launch.planned()
    # They start while the models load. On a CPU they would gain nothing: the drafter's passes outlast all other work.
    is_host_bound = launch.drafter and settings.safeguards and devices["drafter"].is_gpu and (os.cpu_count() or 1) > 2
    sides = side_processes() if is_host_bound else ()
    use_one_blas_thread()
    _ready_devices(launch, devices, plan)
    disk, names = _open_disk(settings), launch.device_names
    by_name = {name: Scheduler() for name in names.values()}
    schedulers = {role: by_name[name] for role, name in names.items()}

    residency, shelf, trace = None, None, None
    if launch.drafter:  # first, since it may have to leave the device before the target fits
        drafter = Drafter.open(launch.drafter, renderer, devices["drafter"], settings, launch.assets)
        if devices["drafter"].is_gpu:
            drafter.scorer.warm_up(settings)
        residency, trace = Residency(drafter.scorer, plan.choices, settings), drafter.trace
        identity = (launch.wording or launch.model.file).identity
        shelf = view_shelf(disk, identity, launch.drafter, renderer.template, settings) if disk else None

    target: Target
    if settings.upstream:
        engine, target = None, UpstreamTarget(settings.upstream, settings, efforts)
    else:
        engine = open_engine(launch, plan, devices, schedulers, disk)
        target = LocalTarget(launch, renderer, engine, devices["target"])
    to_park = engine if plan.choices.parks else None
    scorer = PlacedScorer(residency, schedulers["drafter"], to_park) if residency else None
    store = ViewStore(shelf, text_bytes := settings.text_cache_mib << 20)
    for tokenizer in [renderer.tokenizer, *([scorer.tokenizer] if scorer else [])]:
        tokenizer.remember_at_most(text_bytes // 16)
    pipeline = make_pipeline(renderer, scorer, store, target.restorable, trace, settings.catches_up, sides)
    catch_up = None
    if engine and settings.catches_up:
        backlog = Shelf(disk, "backlog", launch.model.file.identity) if disk else None
        catch_up = CatchUp(engine.ahead, renderer, engine.context, scorer is not None, backlog)
    embedder = residency.scorer.embedder if residency else None
    turns = schedulers["drafter"] if embedder else by_name.get("cpu", Scheduler())
    encoder = ServedEncoder(settings, embedder.encoder if embedder else None, turns)
    images = ImageReader(launch.projector, renderer.template) if launch.projector else None
    return Service(launch, plan, devices, renderer, pipeline, scorer, target, disk, catch_up, encoder, images)


def open_engine(
    launch: Launch,
    plan: Plan,
    devices: dict[str, Device],
    schedulers: Mapping[str, Scheduler],
    disk: Disk | None = None,
) -> Engine:
    """Devices and schedulers go by role."""
    limits, draft_model = plan.engine_limits, None
    if launch.draft_model:
        draft_model = DraftModel(launch.draft_model, devices["draft"], schedulers["draft"], launch.model, limits)
    draft = draft_model or launch.block_draft
    return Engine(launch.model, devices, schedulers["target"], limits, launch.settings, disk, draft, launch.projector)


def _ready_devices(launch: Launch, devices: dict[str, Device], plan: Plan) -> None:
    log.info("plan: %s", "; ".join([plan.summary(), *plan.device_lines()]))
    launch.prove_cards(devices)
    for role, limit in plan.limits.items() if devices["target"].is_gpu or launch.settings.memory_limit else ():
        devices[role].backend.set_limit(limit)


def _open_disk(settings: Settings) -> Disk | None:
    if settings.disk_folder is None:
        return None
    return Disk(settings.disk_folder, settings.disk_megabytes * 10**6, settings.disk_hours * 3600)
