"""The models of a launch, their devices and their memory plan. Nothing is loaded yet."""

import logging
from dataclasses import dataclass, replace

from pflash import _native
from pflash.compression.assets.default_drafter import default_drafter, small_relative
from pflash.compression.assets.loading import Assets, load_assets
from pflash.compression.scoring.dry_run import ScoringDryRun
from pflash.config.settings import Settings
from pflash.engine.self_test import prove, proven_products
from pflash.engine.speculation.draft_model import check_vocabulary
from pflash.errors import ModelError, SettingsError
from pflash.models.block_draft import BlockDraftFile, is_block_draft
from pflash.models.hub import locate_model, locate_wording
from pflash.models.model_file import ModelFile
from pflash.models.placement import HOST, stage_roles
from pflash.models.split_files import open_gguf
from pflash.models.tokenizer import Tokenizer
from pflash.models.vision.locating import locate_named_projector, locate_projector
from pflash.models.vision.projector import Projector
from pflash.models.wording import Wording
from pflash.planning.dry_run import Placed
from pflash.planning.plan import Plan
from pflash.planning.planner import OPENED_BYTES, choose_speculator, fits_without_host, make_plan
from pflash.runtime.devices import Device, full_name, open_device, stage_devices
from pflash.runtime.memory import available_bytes, host_bytes

log = logging.getLogger(__name__)

_AUTOMATIC = "auto"
_LEAST_FURTHER_CARD = 3 << 30  # a stage's workspace and the runtime take most of that


@dataclass(frozen=True)
class Launch:
    settings: Settings
    model: ModelFile  # the target, or in front of an upstream the drafter
    target: ModelFile | None  # unless an upstream generates
    drafter: ModelFile | None
    assets: Assets | None
    draft_model: ModelFile | None
    wording: Wording | None = None  # of the upstream's model
    cards: int = 1  # for the target, if --target-device does not list them
    projector: Projector | None = None
    block_draft: BlockDraftFile | None = None  # in place of a draft model; it lies with the target

    @classmethod
    def of(cls, name: str | None, settings: Settings, may_calibrate: bool = True) -> "Launch":
        """In front of an upstream, `name` is optional, and only its tokenizer and template are used."""
        named = None
        if name and not settings.upstream:
            named = ModelFile(locate_model(name, settings.cache_dir), settings.metadata)
            settings = _with_gpu_layers(settings, named)
        wording = Wording.read(locate_wording(name, settings.cache_dir)) if name and settings.upstream else None
        drafter = (
            _open_drafter(named or (wording.tokenizer if wording else None), settings) if settings.enabled else None
        )
        if not (model := named or (drafter if settings.upstream else None)):
            raise SettingsError("name a MODEL, or a server with --prefill-upstream-base")
        target, draft_model, block_draft = None if settings.upstream else model, None, None
        if target and choose_speculator(target, settings) == "draft":
            if not (settings.draft or drafter):
                raise SettingsError("--speculator draft needs --draft MODEL, or --pflash on to use its drafter")
            draft_name = settings.draft or settings.drafter or small_relative(target.vocabulary)
            if is_block_draft(file := open_gguf(locate_model(draft_name, settings.cache_dir))):
                block_draft = BlockDraftFile(file, target)
            else:
                check_vocabulary(draft_model := ModelFile(file.path), target)
        assets = load_assets(drafter, settings, may_calibrate) if drafter else None
        projector = _open_projector(name, target, settings) if name and target else None
        return cls(
            settings, model, target, drafter, assets, draft_model, wording, projector=projector, block_draft=block_draft
        )

    @property
    def device_names(self) -> dict[str, str]:
        """By role."""
        settings = self.settings
        stages = stage_devices(settings.device, len(settings.tensor_split or ()) or self.cards)
        shares = settings.tensor_split or [1] * len(stages)
        if len(shares) != len(stages):
            raise SettingsError("--tensor-split needs one number for each device of --target-device")
        stages = [name for name, share in zip(stages, shares, strict=True) if share]
        names = dict(zip(stage_roles(len(stages) if self.target else 1), stages, strict=False))
        if self.drafter:
            names["drafter"] = settings.drafter_device or settings.draft_device or stages[0]
        if self.draft_model:
            names["draft"] = settings.draft_device or stages[0]
        return {role: full_name(name) for role, name in names.items()}

    def planned(self) -> tuple["Launch", dict[str, Device], Plan]:
        """On as few cards as fit, with the devices open. The host helps only where all of them are too few."""
        launch, devices = self, self.open_devices()
        while launch._may_take_another_card and not fits_without_host(launch._placed(devices), self.settings):
            more = replace(launch, cards=launch.cards + 1)
            if not (opened := more._open_last_card(devices)):
                break
            launch, devices = more, opened
        launch = launch._without_costly_projector(devices)
        plan = launch.plan(devices)
        if HOST in plan.peaks:
            devices[HOST] = open_device("cpu", self.settings.threads)
        return launch, devices, plan

    def _without_costly_projector(self, devices: dict[str, Device] | None) -> "Launch":
        """One that nobody asked for must not keep the model from fitting."""
        if not self.projector or self.settings.projector != _AUTOMATIC:
            return self
        blind = replace(self, projector=None)
        if fits_without_host(self._placed(devices), self.settings) or not fits_without_host(
            blind._placed(devices), self.settings
        ):
            return self
        log.warning(
            "images are off, since the model fits only without its projector; --mmproj %s insists", self.projector.path
        )
        return blind

    @property
    def _may_take_another_card(self) -> bool:
        is_free = replace(self, cards=self.cards + 1).device_names != self.device_names
        is_whole = self.target and self.target.shape.is_indivisible
        return is_free and not is_whole and self.cards < _native.gpu_count()

    def _open_last_card(self, others: dict[str, Device]) -> dict[str, Device] | None:
        """None if it is too old, is part of the processor, or has too little room to help."""
        try:
            devices = self.open_devices(others)
        except ModelError as error:
            log.info("a further card is left out: %s", error)
            return None
        card = devices[stage_roles(self.cards)[-1]].backend.card_memory
        return devices if card and not card.is_integrated and card.free >= _LEAST_FURTHER_CARD else None

    def plan(self, devices: dict[str, Device] | None = None) -> Plan:
        """Without devices, it is for ones that have as much memory as --device-memory-limit says."""
        return make_plan(self._without_costly_projector(devices)._placed(devices), self.settings)

    def _placed(self, devices: dict[str, Device] | None) -> Placed:
        names, limit = self.device_names, self.settings.memory_limit
        if devices is None:
            capacities = dict.fromkeys(names.values(), limit or 0)
        else:
            free = {names[role]: available_bytes(d.backend) + OPENED_BYTES * d.is_gpu for role, d in devices.items()}
            capacities = {name: min(size, limit or size) for name, size in free.items()}
        card = devices["target"].backend.card_memory if devices else None
        if self.target and names["target"] != "cpu" and not (card and card.is_integrated):
            names[HOST], capacities["cpu"] = "cpu", host_bytes()
        scoring = None
        if self.drafter and self.assets:
            scoring = ScoringDryRun(self.drafter, self.assets, self.settings, names["drafter"] != "cpu")
        encoder = self.assets.encoder if self.assets else None
        return Placed(
            self.target, scoring, self.draft_model, names, capacities, encoder, self.projector, self.block_draft
        )

    def open_devices(self, opened: dict[str, Device] | None = None) -> dict[str, Device]:
        """By role. Beside the target, the drafter has a back end of its own, so that neither can take the other's
        memory."""
        settings, names = self.settings, self.device_names
        devices = dict(opened or {})
        for role, name in names.items():
            if role in devices:
                continue
            if role == "draft" and name == names["target"]:
                devices[role] = devices["target"]
            else:
                devices[role] = open_device(name, settings.threads, settings.gpu_kernels)
        return devices

    def prove_cards(self, devices: dict[str, Device]) -> None:
        settings = self.settings
        with_experts = any(model and model.shape.experts for model in (self.target, self.drafter, self.draft_model))
        for role, device in devices.items():
            if not device.is_gpu:
                continue
            if not (products := proven_products(device.backend.description, settings, with_experts)):
                spare = open_device(self.device_names[role], kernels=settings.gpu_kernels)  # its scratch goes with it
                products = prove(spare, settings, with_experts)
            device.backend.prefer_integers(products == "int8" and role != "drafter")


def _with_gpu_layers(settings: Settings, target: ModelFile) -> Settings:
    left = target.shape.blocks - (settings.gpu_layers or target.shape.blocks)
    return replace(settings, host_blocks=max(left, settings.host_blocks or 0)) if left > 0 else settings


def _open_projector(model_name: str, target: ModelFile, settings: Settings) -> Projector | None:
    """A model whose own projector cannot be had, or is of a kind that we lack, still serves text."""
    sizes = {"least_tokens": settings.image_least_tokens, "most_tokens": settings.image_most_tokens}
    if settings.projector and settings.projector != _AUTOMATIC:
        return Projector(locate_named_projector(settings.projector, settings.cache_dir), target, **sizes)
    try:
        path = locate_projector(model_name, settings.cache_dir) if settings.projector else None
        if not path and any(sizes.values()):
            log.warning("--image-min-tokens and --image-max-tokens have no effect without a projector")
        return Projector(path, target, **sizes) if path else None
    except ModelError as error:
        log.warning("images are off: %s", error)
        return None


def _open_drafter(target: ModelFile | Tokenizer | None, settings: Settings) -> ModelFile:
    if settings.drafter:
        return ModelFile(locate_model(settings.drafter, settings.cache_dir))
    name = default_drafter(settings, target.vocabulary if target else None)
    try:
        return ModelFile(locate_model(name, settings.cache_dir))
    except ModelError as error:
        raise ModelError(f"{error}. That is the default drafter; name another with --prefill-drafter") from None
