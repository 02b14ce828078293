"""A model is a graph compiled for a device."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkernels import conv2d
from opkernels._backends.cpu.threads import get_num_threads
from opkernels._core import dtypes
from opkernels._core.cache import BoundedCache
from opkernels._core.dtypes import ALL_FLOATS, FLOATS
from opkernels._core.entries import entry
from opkernels._core.garbage import collection_paused
from opkernels._core.integers import whole
from opkernels._core.maps import TO_NHWC
from opkernels._core.param import one_of
from opkernels._core.tensor import Array, TensorSpec
from opkernels._runtime import discovery, interop
from opkernels._runtime.arrays import to_device, to_host
from opkernels.conv2d.choice import Tuned
from opkernels.net import passes, segmented
from opkernels.net.execution import kernels, profile
from opkernels.net.execution.executor import Executor
from opkernels.net.execution.schedule import Schedule
from opkernels.net.execution.schedule_cache import ScheduleCache
from opkernels.net.graph import Graph
from opkernels.net.inputs import by_name, check, example_arrays, fed_defaults
from opkernels.net.limits import Budget, OutOfMemoryError
from opkernels.net.lowering import constants, default_inputs, support
from opkernels.net.lowering.reuse import Lowerer
from opkernels.net.outputs import check_outs, outs_by_name
from opkernels.net.templates import Rewriter

MAX_SPECIALISATIONS = 4


class _SpecialisedGraph:
    """This holds a graph whose settings are folded in, and what its earlier shapes left."""

    def __init__(self, graph: Graph, lowerer: Lowerer, executor: Executor) -> None:
        self.graph, self.lowerer, self.rewriter = graph, lowerer, Rewriter(graph.constants.values())
        self.schedules = ScheduleCache(executor.forget)


class Model:
    """A model runs a graph on a device. Get one from `compile`.

    Call it with an array for each input, in order or as a dict by name. It returns an array, or a
    dict by name if there are several outputs. The results are the same kind of array as the first
    input, are on the same device, and have its dtype if that is a float.

    Results go into `out` if that is given. It is an array, or a dict with some of the outputs.

    >>> from opkernels import net
    >>> model = compile(net.zoo.squeezenet_v1_1(), "reference", outputs=["conv1", "pool1"])
    >>> results = model(np.zeros((2, 3, 31, 31), np.float32))
    >>> results["pool1"].shape
    (2, 64, 7, 7)
    """

    graph: Graph
    device: str
    dtype: str

    def __init__(
        self,
        graph: Graph,
        device: str,
        dtype: Any,
        methods: Mapping[str, str],
        memory_limit: int | None,
        precision: str,
    ) -> None:
        self._init_arguments = graph, device, dtype, methods, memory_limit, precision
        self._device = discovery.find(device)
        _ = self._device.traits  # A bad environment variable fails here, and not for each input.
        self.graph, self.device = graph, self._device.name
        allowed = ALL_FLOATS if self.device == "reference" else FLOATS
        self.dtype = one_of("dtype", interop.dtype_of(dtype).name, allowed)
        self._precision = one_of("precision", precision, ("exact", "fast"))
        self._limit = None if memory_limit is None else whole("memory_limit", memory_limit, 0)
        self._methods, self._settings = methods, support.settings_of(graph)
        # The executor's arenas would keep an evicted graph's schedules alive, with their weights.
        self._specialised: BoundedCache[_SpecialisedGraph] = BoundedCache(
            MAX_SPECIALISATIONS, lambda evicted: evicted.schedules.clear()
        )
        self._variants: BoundedCache[Model] = BoundedCache(MAX_SPECIALISATIONS)
        self._executor = Executor(self._device, self._limit)
        name, options = self.device, self._init_arguments[3:]
        self._segmented = segmented.of(
            graph, self._device, self.dtype, self._limit, lambda g, t: Model(g, name, t, *options)
        )
        is_fixed = not self._settings and not (self._segmented and self._segmented.waits)
        if self._limit is not None and is_fixed and default_inputs(graph) is not None:
            self.memory()

    def __repr__(self) -> str:
        return f"<Model {self.graph.name} on {self.device} in {self.dtype}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments. A bare "cuda" means the current device when unpickled."""
        return Model, self._init_arguments

    @entry
    def __call__(
        self, *inputs: Array | Mapping[str, Array], out: Array | Mapping[str, Array] = None
    ) -> Array | dict[str, Array]:
        key = None
        if len(inputs) == 1 and type(x := inputs[0]) is np.ndarray and not self._settings:
            key = x.shape, x.dtype, get_num_threads(), Tuned.epoch
            fast_path = self._executor.fast_paths.get(key)
            if fast_path and (result := fast_path(x, out)) is not None:
                return result
        if variant := self._variant(inputs):
            return variant(*inputs, out=out)
        given, outs = by_name(self.graph, inputs), outs_by_name(self.graph.outputs, out)
        try:
            return self._run(given, outs, key)
        except MemoryError as error:
            raise OutOfMemoryError(f"{self} needs more memory than there is: {error}") from error

    def _variant(self, inputs: Sequence[Any]) -> "Model | segmented.Segmented | None":
        """Return what runs a call that replaces defaults, or a graph that is cut into segments."""
        if not (names := fed_defaults(self.graph, inputs)):
            return self._segmented

        def variant() -> Model:
            support.check(graph := self.graph.select(inputs=names))
            return Model(graph, self.device, *self._init_arguments[2:])

        return self._variants.fetch(names, variant)

    def _run(
        self, given: Mapping[str, Array], outs: Mapping[str, Array], key: Any
    ) -> Array | dict[str, Array]:
        with interop.current_stream(*given.values(), *outs.values()):
            arrays = {name: interop.view(array, name) for name, array in given.items()}
            channels_last = self._channels_last(given, arrays)
            schedule = self._schedule(arrays, channels_last)
            arrays |= {name: arrays[name].transpose(TO_NHWC) for name in channels_last}
            data = {name: arrays[name] for name in schedule.program.inputs}
            first = given[next(iter(data))] if data else None
            if outs:
                specs = {name: y.spec for name, y in schedule.program.outputs.items()}
                check_outs(outs, specs, next(iter(data.values()), None), arrays.values())
            results = self._executor.run(
                schedule, data, first if interop.any_foreign(first) else None, outs
            )
            if key and data:
                self._executor.cache_fast_path(key, schedule)
        return results if len(results) > 1 else results[self.graph.outputs[0]]

    def memory(self, *inputs: Any) -> profile.Memory:
        """Return the memory that a call needs.

        This also compiles the kernels and packs the weights, so the first call does not have to.

        Here and in `profile` and `tune`, each input is an array or a shape. The default is the
        graph's declared shapes, with a free batch size taken as 1.
        """
        if variant := self._variant(inputs):
            return variant.memory(*inputs)
        schedule = self._schedule(arrays := example_arrays(self.graph, inputs, self._settings))
        # A shape does not say where the inputs will be.
        if inputs and all(hasattr(x, "dtype") for x in by_name(self.graph, inputs).values()):
            self._executor.overlap_for(schedule, arrays.values())
        return profile.Memory(schedule.arena.size, schedule.scratch, schedule.arena.live)

    def profile(self, *inputs: Any) -> profile.Profile:
        """Time each layer. An input given as a shape is filled with random data."""
        if variant := self._variant(inputs):
            return variant.profile(*inputs)
        arrays = example_arrays(self.graph, inputs, self._settings, random=True)
        schedule = self._schedule(arrays)
        data = {
            tensor: to_device(np.array(to_host(arrays[name]), tensor.dtype, order="C"), self.device)
            for name, tensor in schedule.program.inputs.items()
        }
        memory = self.memory(arrays)
        with self._executor.mutex.lock, self._device.selected():
            return profile.measure(self._executor.bound(schedule), data, self._device, memory)

    def tune(self, *inputs: Any, file: str | os.PathLike[str] | None = None) -> dict[str, str]:
        """Tune each convolution as `conv2d.tune` does, and return the fastest kernels by layer."""
        if variant := self._variant(inputs):
            return variant.tune(*inputs, file=file)
        winners: dict[Any, str] = {}
        steps = self._schedule(example_arrays(self.graph, inputs, self._settings)).program.steps
        convolutions = [
            s for s in steps if isinstance(s.param, conv2d.Param) and s.output.spec.nbytes
        ]
        for step in convolutions:
            if step.problem() not in winners:
                times = conv2d.tune(*step.inputs[0].spec[:2], step.param, self.device, file=file)
                winners[step.problem()] = next(iter(times))
        return {step.layer: winners[step.problem()] for step in convolutions}

    def _channels_last(
        self, given: Mapping[str, Array], arrays: Mapping[str, Array]
    ) -> tuple[str, ...]:
        """Return the names of the channels-last tensors, which are read without reordering."""
        tensors = (n for n in given if n not in self._settings and interop.is_tensor(given[n]))
        images = (name for name in tensors if arrays[name].ndim == 4)
        return tuple(name for name in images if interop.is_channels_last(arrays[name]))

    def _schedule(
        self, arrays: Mapping[str, Array], channels_last: tuple[str, ...] = ()
    ) -> Schedule:
        for name, array in arrays.items():
            discovery.home(array, name)
        specialised = self._specialise(
            {name: to_host(arrays[name]) for name in sorted(self._settings)}, arrays
        )
        forms = tuple((array.shape, array.dtype) for array in arrays.values())
        key = forms, channels_last, self._device.traits, Tuned.epoch
        return specialised.schedules.fetch(
            key, lambda: self._plan(specialised, arrays, channels_last)
        )

    def _specialise(
        self, settings: Mapping[str, np.ndarray], operands: Mapping[str, Array]
    ) -> _SpecialisedGraph:
        def specialise() -> _SpecialisedGraph:
            copies = {name: np.array(array) for name, array in settings.items()}
            budget = Budget(self.graph.constants.values())
            for name, operand in operands.items():
                budget.add_input(name, TensorSpec.of(operand))
            graph = constants.folded(self.graph, copies, budget)
            budget = Budget([*self.graph.constants.values(), *copies.values()])
            lowerer = Lowerer(graph, dtypes.of(self.dtype), self._precision, budget)
            return _SpecialisedGraph(graph, lowerer, self._executor)

        key = [(a.shape, a.dtype, hashlib.blake2b(a.tobytes()).digest()) for a in settings.values()]
        return self._specialised.fetch(tuple(key), specialise)

    @collection_paused()
    def _plan(
        self,
        specialised: _SpecialisedGraph,
        arrays: Mapping[str, Array],
        channels_last: tuple[str, ...],
    ) -> Schedule:
        graph, device = specialised.graph, self._device
        for name, array in arrays.items():
            check(
                name,
                array,
                self.graph.inputs[name],
                allow_float64=name in self._settings or device.kind == "reference",
            )
        operands = {name: TensorSpec.of(arrays[name]) for name in graph.inputs}
        program = passes.fuse_norms(specialised.lowerer.program(operands, channels_last))
        with device.selected():
            program = passes.placed(specialised.rewriter.rewritten(program), device.alignment)
            any_size = any(
                (declared.shape or ())[1:] != operands[name].shape[1:]
                for name, declared in graph.inputs.items()
            )
            return Schedule(program, device, self._methods, self._limit, any_size)


@entry
def compile(
    graph: Graph,
    device: str | None = None,
    *,
    dtype: Any = "float32",
    outputs: str | Sequence[str] | None = None,
    method: str | Mapping[str, str] | None = None,
    memory_limit: int | None = None,
    precision: str = "exact",
) -> Model:
    """Return a model that runs `graph` on `device`, which is "cpu" by default.

    Each input shape is planned the first time that the model sees it.

    dtype: "float32", "float16" or "bfloat16", for the intermediate tensors. Inputs may have any of
        the three.
    outputs: the layers or tensors to return instead of the graph's outputs. Layers that they do not
        need are not run.
    method: "gemm", "winograd", "fft" or "direct", for every convolution or as a dict by layer. A
        layer that the algorithm cannot run gets the default choice.
    memory_limit: the maximum bytes of tensors and scratch. Kernels are chosen to fit. If none do,
        UnsupportedError says how much is needed.
    precision: "fast" lets float32 use TF32, or about 15 bits on AMX.

    >>> from opkernels import net
    >>> compile(net.zoo.squeezenet_v1_1(), "cpu", dtype="float16")
    <Model squeezenet_v1_1 on cpu in float16>
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must come from net.load, net.zoo or net.Builder, and is {graph!r:.60}"
        )
    methods = kernels.methods_by_layer(method, graph)
    part = graph.select(outputs)
    return Model(part, "cpu" if device is None else device, dtype, methods, memory_limit, precision)


def shapes(graph: Graph, *inputs: Any) -> dict[str, tuple[Any, ...]]:
    """Return the shape of every tensor. Inputs are given as for `Model.memory`.

    A size that depends on the data is None. Tensors are left out from where a setting does.

    >>> from opkernels import net
    >>> shapes(net.zoo.squeezenet_v1_1(), (4, 3, 227, 227))["pool1"]
    (4, 64, 56, 56)
    """
    if names := fed_defaults(graph, inputs):
        graph = graph.select(inputs=names)
    settings = support.settings_of(graph)
    arrays = example_arrays(graph, inputs, settings)
    for name, array in arrays.items():
        check(name, array, graph.inputs[name], allow_float64=True)
    operands = {name: TensorSpec.of(a) for name, a in arrays.items() if name not in settings}
    known = {name: np.array(to_host(arrays[name])) for name in settings}
    return segmented.shapes(graph, operands, known)
