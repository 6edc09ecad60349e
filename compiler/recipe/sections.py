"""Every key of a recipe, with its type, its default and the description that editors show."""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tensorsmith.adapters import StoreFormat
from tensorsmith.compiler.recipe import names
from tensorsmith.decoder import CacheFormat
from tensorsmith.dialect.table_formats import TableFormat
from tensorsmith.dialect.weight_formats import Method, WeightFormat
from tensorsmith.gpu import GPU_TARGETS, Compute
from tensorsmith.settings import values
from tensorsmith.settings.kinds import Bytes, Count, Fraction, Size, Switch, Text
from tensorsmith.settings.section import Section
from tensorsmith.split import MOST_RANKS

TargetName = Literal["cpu", "onnx", "cuda", "tensorrt"]
Dtype = Literal["float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
Weights = Literal["fp16", "int8", "int4", "fp8"]
WeightsOrAuto = Literal[Weights, "auto"]
TablesOrAuto = Literal[TableFormat, "auto"]
Goal = Literal["fastest", "smallest", "truest"]
Activations = Literal["auto", "float", "int8", "fp8"]
BlockSize = Literal[16, 32, 64, 128, 256]
Metric = Literal["accuracy", "auc", "perplexity"]
TableLayout = Literal["auto", "rows", "interleaved"]
AdapterMode = Literal["switch", "merge"]

AUTO: Final = "auto"
"""As a precision, has the compiler search for one."""
GENERATED = "generated"
"""As `data.calibration`, has a decoder write its own text."""
MOST_RESIDENT = 4096
SPARE_SLOTS = 8
"""A router's heads are always resident. By default at least this many other adapters fit beside them."""

_Ranks = Annotated[int, Field(ge=1, le=MOST_RANKS), BeforeValidator(values.whole_number)]
_Distance = Annotated[float, Field(ge=0), BeforeValidator(values.number)]
_Duration = Annotated[float, Field(gt=0), BeforeValidator(values.number)]
_Dimension = Annotated[Annotated[int, Field(ge=1)] | str, BeforeValidator(names.dimension)]
_TableFormat = Annotated[TableFormat, values.choice(TableFormat)]
_Mapping = BeforeValidator(values.mapping)


class ModelSection(Section):
    """The model to compile: exactly one of torch, hf and onnx."""

    torch: Text | None = None
    """FILE.py:FUNCTION, a function without arguments that returns an nn.Module."""
    weights: Text | None = None
    """A state dict for the torch model: .safetensors, .pt or .bin."""
    hf: Text | None = None
    """A Hugging Face hub id or folder. The task comes from its config."""
    onnx: Text | None = None
    """An .onnx file."""


class InputSection(Section):
    """One argument of forward()."""

    dtype: Annotated[Dtype, values.choice(Dtype)]
    """The type of its elements."""
    shape: list[_Dimension]
    """A size for each fixed axis, and a name for each axis that varies."""


class AxisSection(Section):
    """The sizes at which a named axis is validated and timed."""

    min: Size | None = None
    """The smallest size."""
    opt: Count | None = None
    """The usual size, at which latency is measured."""
    max: Count | None = None
    """The largest size."""


class DataSection(Section):
    """Real inputs: an .npz or a folder of them; text files or a folder of pictures for Hugging Face models."""

    calibration: Text | None = None
    """The data that quantization learns from. With generated, a decoder writes its own text."""
    validation: Text | None = None
    """The data that the gates are measured on. Without it, inputs are synthetic."""
    samples: Count | None = None
    """The most rows to take from each. Larger data is sampled with a fixed seed."""


class RouterSection(Section):
    """A module that chooses each row's adapter, compiled into the same graph."""

    torch: Text
    """FILE.py:FUNCTION. Its module takes any of the model's inputs, and gives a logit for each adapter in lora."""
    weights: Text | None = None
    """A state dict for the router: .safetensors, .pt or .bin."""
    temperature: Annotated[float, Field(gt=0), BeforeValidator(values.number)] = 1.0
    """The logits are divided by this before the softmax."""
    top_k: Count = 1
    """How many adapters a row mixes."""
    fallback: Text | None = None
    """The adapter for a row whose scores are not finite. By default the base model."""


class AdaptersSection(Section):
    """LoRA adapters, as PEFT saves them."""

    mode: Annotated[AdapterMode, values.choice(AdapterMode)] = "switch"
    """With switch, each row picks its own at run time. With merge, one adapter is folded into the weights."""
    lora: Annotated[dict[str, Text], _Mapping] = {}
    """The PEFT folder or hub id for each name."""
    max_rank: Annotated[int, Field(ge=1, le=1024), BeforeValidator(values.whole_number)] = 64
    """The highest rank that an adapter may have."""
    layers: Annotated[list[Text], BeforeValidator(values.names, json_schema_input_type=list[str] | str)] = []
    """Names or globs of the linear layers that may take an adapter. By default all of them."""
    resident: Annotated[int, Field(ge=1, le=MOST_RESIDENT), BeforeValidator(values.whole_number)] = 32
    """How many adapters are in memory at once. The least recently used makes room."""
    dtype: Annotated[StoreFormat, values.choice(StoreFormat)] | None = None
    """How adapters are held. By default fp32 in a lossless recipe, and otherwise fp16."""
    router: RouterSection | None = None
    """Chooses each row's adapter."""

    @model_validator(mode="before")
    @classmethod
    def _leave_room_beside_heads(cls, written: Any) -> Any:
        routed = isinstance(written, dict) and written.get("router") and isinstance(written.get("lora"), dict)
        if routed and written.get("resident") is None:
            wanted = len(written["lora"]) + SPARE_SLOTS
            if wanted > cls.model_fields["resident"].default:
                return {**written, "resident": min(wanted, MOST_RESIDENT)}
        return written


class QuantizeSection(Section):
    """Stores the weights of linear layers in fewer bits."""

    weights: Annotated[WeightsOrAuto, values.choice(WeightsOrAuto)] = "int8"
    """The precision of every layer that skip and layers do not name. With auto, a search chooses each one's."""
    activations: Annotated[Activations, values.choice(Activations)] = "auto"
    """Whether a layer rounds its input too: int8 for integer weights, fp8 for fp8. With auto, a kernel may."""
    block_size: Annotated[BlockSize, values.choice(BlockSize)] | None = None
    """How many weights share a scale. By default 32 for int4, 128 for int8, and a row for fp8 or a GPU's int8."""
    method: Annotated[Method, values.choice(Method)] | None = None
    """How weights are rounded. By default the best method that the data at hand allows."""
    skip: Annotated[list[Text], BeforeValidator(values.names, json_schema_input_type=list[str] | str)] = []
    """Names or globs of layers to leave as they are."""
    layers: Annotated[dict[str, Annotated[WeightFormat, values.choice(WeightFormat)]], _Mapping] = {}
    """Another precision for the layers that a name or glob matches."""
    block_sizes: Annotated[dict[str, Annotated[BlockSize, values.choice(BlockSize)]], _Mapping] = {}
    """Another block size for the layers that a name or glob matches."""
    hold_out: Annotated[float, Field(gt=0, le=0.9), BeforeValidator(values.number)] | None = None
    """The share of the calibration data that is not learnt from. auto checks its plans on that part."""

    @property
    def precision(self) -> Weights:
        """int8 stands in for auto, until a search has resolved it."""
        return "int8" if self.weights == AUTO else self.weights


class QuantizeTablesSection(Section):
    """Stores the rows of embedding tables in fewer bits."""

    default: Annotated[TablesOrAuto, values.choice(TablesOrAuto)] = "int8"
    """The precision of tables that are not named: int8, or fp32 where tables names some. auto chooses each one's."""
    tables: Annotated[dict[str, _TableFormat], _Mapping] = {}
    """The precision of the tables that a name or glob matches."""
    ratio: Annotated[float, Field(ge=1), BeforeValidator(values.number)] | None = None
    """How many times smaller than fp32 the by_use tables are together, with scales and maps. By default 8."""

    @model_validator(mode="before")
    @classmethod
    def _change_only_named_tables(cls, written: Any) -> Any:
        if isinstance(written, dict) and written.get("tables") and written.get("default") is None:
            return {**written, "default": "fp32"}
        return written

    @property
    def precision(self) -> TableFormat:
        """int8 stands in for auto, until a search has resolved it."""
        return "int8" if self.default == AUTO else self.default


class AutoSection(Section):
    """What the search of quantize: auto and quantize_tables: auto looks for, among the plans that meet the gates."""

    goal: Annotated[Goal, values.choice(Goal)] = "fastest"
    """The fastest at the opt shapes (a decoder: in decode at batch 1), the smallest, or the truest within max_size."""
    max_size: Bytes | None = None
    """The most that the first target's graph and weights may take, such as 100MB."""


def _section_or_auto(section: type[Section], key: str) -> BeforeValidator:
    """`auto` stands for the section with that as its `key`."""

    def read(value: object) -> object:
        return (
            {key: AUTO}
            if isinstance(value, str) and value.lower() == AUTO
            else values.optional_section(value)
        )

    return BeforeValidator(read, json_schema_input_type=section | Literal["auto"] | bool | None)


class PlaceTablesSection(Section):
    """Lays out embedding tables by their use, and bounds their memory. It needs access_log, memory or both."""

    access_log: Text | None = None
    """Real inputs, oldest first, in any form that data takes. All of it is counted."""
    memory: Bytes | None = None
    """The most that tables add to each process, such as 256MiB. Other rows are read from the file."""
    layout: Annotated[TableLayout, values.choice(TableLayout)] = "auto"
    """How rows in memory are held. With auto, wide rows are interleaved where that measures clearly faster."""


class PageKvSection(Section):
    """Keeps a decoder's keys and values in a pool of blocks that all requests share."""

    block_size: Annotated[int, Field(ge=1, le=1024), BeforeValidator(values.whole_number)] = 16
    """Tokens in a block."""
    dtype: Annotated[CacheFormat, values.choice(CacheFormat)] | None = None
    """How keys and values are stored. By default fp32 in a lossless recipe, and otherwise fp16."""
    memory: Bytes | None = None
    """The pool's size, such as 1GiB. It is touched only as it fills."""
    blocks: Count | None = None
    """The pool's size in usable blocks, instead of memory."""


class SplitSection(Section):
    """Spreads the model over ranks. tensor, expert and tables share one group of ranks, so those given are equal."""

    tensor: _Ranks | None = None
    """The ranks that share each attention, MLP and vocabulary."""
    pipeline: _Ranks | None = None
    """The stages that the layers are cut into. Each is a group of ranks."""
    expert: _Ranks | None = None
    """The ranks that share each layer's experts."""
    tables: _Ranks | None = None
    """The ranks that share the embedding tables."""


class PassesSection(Section):
    """The optimizations to apply. The compiler knows their order."""

    fuse: Switch = True
    """Folds constants and joins operators, without loss."""
    skip_padding: Switch = True
    """Computes nothing on an encoder's padding, where no output reads it."""
    skip_unread: Switch = True
    """Computes only the rows that an output reads, as a classifier's last layer needs one token."""
    share_inputs: Annotated[
        list[Text], BeforeValidator(values.names, json_schema_input_type=list[str] | str)
    ] = []
    """The inputs that are the same for a whole batch of candidates. What follows from them is computed once."""
    quantize: Annotated[QuantizeSection | None, _section_or_auto(QuantizeSection, "weights")] = None
    """Stores the weights of linear layers in fewer bits. true takes the defaults, and auto searches."""
    quantize_tables: Annotated[
        QuantizeTablesSection | None, _section_or_auto(QuantizeTablesSection, "default")
    ] = None
    """Stores the rows of embedding tables in fewer bits. true takes the defaults, and auto searches."""
    auto: AutoSection | None = None
    """The goal of that search."""
    place_tables: Annotated[
        PlaceTablesSection | None,
        BeforeValidator(values.optional_section, json_schema_input_type=PlaceTablesSection | bool | None),
    ] = None
    """Lays out embedding tables by their use, and bounds their memory."""
    page_kv: Annotated[
        PageKvSection | None,
        BeforeValidator(values.optional_section, json_schema_input_type=PageKvSection | bool | None),
    ] = None
    """Pages the KV cache. On by default for Hugging Face decoders. It makes a decoder of a torch or ONNX model."""
    split: SplitSection | None = None
    """Spreads the model over ranks, which are processes on one host or several."""

    @property
    def searched(self) -> list[str]:
        """The passes that ask for auto."""
        asked = {
            "quantize": self.quantize and self.quantize.weights,
            "quantize_tables": self.quantize_tables and self.quantize_tables.default,
        }
        return [name for name, precision in asked.items() if precision == AUTO]


class TargetSection(Section):
    """One engine to build."""

    compute: Annotated[Compute, values.choice(Compute)] | None = None
    """The float type that the engine computes in. By default fp16 on GPUs. cpu and onnx take fp32 only."""
    gpus: Annotated[
        list[Text] | None, BeforeValidator(values.names, json_schema_input_type=list[str] | str | None)
    ] = None
    """For tensorrt, the architectures to build for, such as sm89. By default the GPU that is present."""
    workspace: Bytes | None = None
    """For tensorrt, the most scratch memory that an engine may use, such as 4GiB."""


class GatesSection(Section):
    """What each engine must reach against the source model. An accuracy gate replaces the default ones."""

    max_abs_error: _Distance | None = None
    """The largest difference in any element of any output."""
    min_cosine: Fraction | None = None
    """The lowest cosine similarity, taken over each whole output."""
    max_kl: _Distance | None = None
    """The highest mean KL divergence for a row or token."""
    min_top1_agreement: Fraction | None = None
    """The lowest share of rows whose best class is the source's."""
    max_metric_drop: _Distance | None = None
    """The most that metric may worsen, as an absolute difference."""
    max_latency_ms: _Duration | None = None
    """The highest p99 latency at the opt shapes, in milliseconds."""
    metric: Annotated[Metric, values.choice(Metric)] | None = None
    """What to measure on the validation data: accuracy or auc against its labels, or perplexity on its text."""
    output: Text | None = None
    """The output that KL, top-1 agreement and the metric read."""
    keep_sample: Switch = True
    """Whether the artifact keeps a few inputs and source outputs. Turn it off for private data."""


def _cpu_alone() -> dict[TargetName, TargetSection]:
    return {"cpu": TargetSection(compute="fp32")}


class Recipe(Section):
    """What to compile, how to optimize it, and what the result must reach. Paths are relative to this file."""

    name: Annotated[str, BeforeValidator(names.model_name, json_schema_input_type=str | float)] = "model"
    """The artifact's name. By default that of the recipe's file, or of its folder for recipe.yaml."""
    model: ModelSection
    """The model to compile: exactly one of torch, hf and onnx."""
    feature_version: (
        Annotated[str, BeforeValidator(values.text, json_schema_input_type=str | float)] | None
    ) = None
    """The version of the features that the model was trained on. The server refuses requests that name another."""
    inputs: Annotated[dict[str, InputSection], _Mapping] = {}
    """The arguments of forward(), by name. For torch models only."""
    axes: Annotated[dict[str, AxisSection], _Mapping] = {}
    """The sizes at which each named axis is validated and timed."""
    data: DataSection = Field(default_factory=DataSection)
    """Real inputs for calibration and validation."""
    adapters: Annotated[
        AdaptersSection | None,
        BeforeValidator(values.optional_section, json_schema_input_type=AdaptersSection | bool | None),
    ] = None
    """LoRA adapters. With none named, the engine can still load them later."""
    passes: PassesSection = Field(default_factory=PassesSection)
    """The optimizations to apply."""
    targets: Annotated[
        dict[TargetName, TargetSection],
        BeforeValidator(
            names.targets,
            json_schema_input_type=dict[TargetName, TargetSection | None] | list[TargetName] | TargetName,
        ),
    ] = Field(default_factory=_cpu_alone)
    """The engines to build, by default cpu alone. The first is the one that is loaded by default."""
    gates: GatesSection = Field(default_factory=GatesSection, alias="validate")
    """What each engine must reach against the source model."""

    @field_validator("targets")
    @classmethod
    def _fill_in_compute(cls, targets: dict[TargetName, TargetSection]) -> dict[TargetName, TargetSection]:
        return {
            name: each.model_copy(
                update={"compute": each.compute or ("fp16" if name in GPU_TARGETS else "fp32")}
            )
            for name, each in targets.items()
        }

    def adapters_in(self, mode: AdapterMode) -> AdaptersSection | None:
        return self.adapters if self.adapters and self.adapters.mode == mode else None
