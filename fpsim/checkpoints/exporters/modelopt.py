"""NVIDIA's Model Optimizer."""

from collections.abc import Iterator
from functools import cached_property

from fpsim.checkpoints.exporters.base import Declared, Exporter, Settings
from fpsim.checkpoints.files import Files
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import Patterns, fused_name, parent, split_expert

SIDE_FILE = "hf_quant_config.json"
ALGORITHMS = {
    "NVFP4": Declared("nvfp4", static_inputs=True),
    "W4A16_NVFP4": Declared("nvfp4", weight_only=True),
    "FP8": Declared("fp8-e4m3fn-tensor", static_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Declared("fp8-e4m3fn-row"),
    "FP8_PB_WO": Declared("fp8-e4m3fn-128x128", weight_only=True),
    "MXFP8": Declared("mxfp8-e4m3"),
    "W4A16_MXFP4": Declared("mxfp4", weight_only=True),
    "MXFP4": Declared("mxfp4"),
    "W4A8_MXFP4_FP8": Declared("mxfp4", static_inputs=True, inputs="fp8-e4m3fn-tensor"),
    "NVFP4_AWQ": Declared("nvfp4", static_inputs=True),
}


class ModelOpt(Exporter):
    name = method = "modelopt"
    dialects = ("modelopt", "round-up", "plain")
    marks = (".weight_scale_2",)
    global_scales = (".weight_scale_2",)
    extras = (".pre_quant_scale",)

    @classmethod
    def settings_in(cls, files: Files) -> Settings | None:
        """Some exports have only the side file, and older ones no quant_method."""
        main, side = cls.quantization_config(files) or {}, files.json_beside(SIDE_FILE)
        if not str(main.get("quant_method", cls.method)).lower().startswith(cls.method):
            return None
        settings = side | side.get("quantization", {}) | main | main.get("quantization", {})
        return settings if "quant_algo" in settings or "quant_method" in settings else None

    @property
    def version(self) -> str | None:
        producer = self.settings.get("producer") or {}
        return producer.get("version") if producer.get("name") == self.name else None

    @cached_property
    def exempt(self) -> Patterns:
        return Patterns(self.settings.get("ignore", self.settings.get("exclude_modules")))

    @property
    def declares_kv_scales(self) -> bool:
        return bool(self.settings.get("kv_cache_scheme") or self.settings.get("kv_cache_quant_algo"))

    @property
    def transforms(self) -> list[str]:
        return ["AWQ"] if any(name.endswith(self.extras) for name in self.tensors) else []

    def declared(self, name: str) -> list[Declared]:
        entry = self.settings
        if entry.get("quant_algo") == "MIXED_PRECISION":
            listed, spellings = entry["quantized_layers"], (name, fused_name(name), parent(split_expert(name)[0]))
            entry = next((listed[one] for one in spellings if one in listed), {})
        if not (algorithm := entry.get("quant_algo")):
            return []
        if (known := ALGORITHMS.get(algorithm.upper())) is None:
            return [Declared(f"{algorithm} (integers)" if "INT" in algorithm else algorithm, foreign=True)]
        size, usual = entry.get("group_size"), {"nvfp4": 16, "mxfp4": 32, "mxfp8-e4m3": 32}.get(known.scheme)
        if size and usual and size != usual:
            return [Declared(f"{known.scheme} in groups of {size}")]
        if size and algorithm == "FP8_PB_WO":
            return [Declared(f"fp8-e4m3fn-{size}x{size}", weight_only=True)]
        return [known]

    def config_flaws(self) -> Iterator[Flaw]:
        yield from super().config_flaws()
        side = self.files.json_beside(SIDE_FILE).get("quantization", {})
        for key in ("quant_algo", "group_size"):
            if side.get(key) and side[key] != self.settings[key]:
                yield Flaw("config", SIDE_FILE, f"its {key} is {side[key]}, and config.json's {self.settings[key]}")
        if "exclude_modules" in side:
            exempt = Patterns(side["exclude_modules"])
            for name in sorted(self.layer_names()):
                if exempt.match(name) and not self.exempt.match(name):
                    yield Flaw("config", name, f"it is quantized, and {SIDE_FILE} leaves it in float")
