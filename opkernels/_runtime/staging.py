"""Staging copies a call's arrays to where the kernel can use them, and copies the results back."""

from opkernels._backends.host import CPU
from opkernels._core.device import Device
from opkernels._core.kernel import Launch, packed
from opkernels._core.tensor import Array
from opkernels._runtime import discovery
from opkernels._runtime.arrays import move
from opkernels._runtime.signature import Call, Signature


def run(launch: Launch | None, device: Device, signature: Signature, call: Call) -> list[Array]:
    """Run a launch on `device`, and return the results. An empty result has no launch."""
    if call.home is CPU and device.shares_host_memory:
        return _run_in_host_memory(launch, device, signature, call)
    home, local = call.home, call.home is device
    sources = call.sources if local else [move(array, home, device) for array in call.sources]
    extras = [_moved(array, device, sources[0]) for array in call.extras]
    with device.selected():
        staged = Call(sources, call.outs if local else [], extras, device, call.results)
        results = _launch(launch, signature, staged)
    if not local:
        results = [move(result, device, home, call.sources[0]) for result in results]
    for out, result in zip(call.outs, results, strict=False):
        if result is not out:
            with home.selected():
                home.copy(result, out)
    return results


def _run_in_host_memory(
    launch: Launch | None, device: Device, signature: Signature, call: Call
) -> list[Array]:
    """Run on a device that shares the host's memory, without copying arrays where possible."""
    hosts = call.outs or [CPU.empty(spec.shape, spec.dtype.numpy) for spec in call.results]
    results = [device.share(host, written=True) for host in hosts]
    shared: list[tuple[Array, Array]] = []

    def lent(array: Array) -> Array:
        """OpenCL leaves two buffers on the same host memory undefined, so reuse one or copy."""
        if array is None or discovery.home(array, "an input") is not CPU:
            return _moved(array, device, results[0])
        for host, buffer in shared:
            if host.__array_interface__ == array.__array_interface__:
                return buffer
        if any(CPU.overlap(array, other) for other in (*hosts, *(host for host, _ in shared))):
            return device.upload(array)
        shared.append((array, device.share(array, written=False)))
        return shared[-1][1]

    sources, extras = list(map(lent, call.sources)), list(map(lent, call.extras))
    try:
        _launch(launch, signature, Call(sources, results, extras, device, call.results))
    except BaseException:
        device.end_sharing((), ())
        raise
    device.end_sharing(results, hosts)
    return hosts


def _moved(extra: Array, device: Device, like: Array) -> Array:
    return None if extra is None else move(extra, discovery.home(extra, "an input"), device, like)


def _launch(launch: Launch | None, signature: Signature, call: Call) -> list[Array]:
    """Launch on the arrays' own device, with dense copies of those that the kernel cannot take."""
    device, outs, like = call.home, call.outs, call.sources[0]
    new = device.empty if outs else device.result
    results = [
        outs[i]
        if outs and device.can_use_directly(outs[i], spec)
        else new(spec.shape, spec.dtype.numpy, like)
        for i, spec in enumerate(call.results)
    ]
    if launch is None:
        return results
    sources = [
        array if device.can_use_directly(array, spec) else device.dense_copy(array, like)
        for array, spec in zip(call.sources, signature.sources, strict=True)
    ]
    extras = call.extras.copy()
    for i, (array, spec) in enumerate(zip(extras, signature.extras.values(), strict=False)):
        if array is not None and (
            not device.can_use_directly(array, spec) or (outs and device.overlap(array, results[0]))
        ):
            extras[i] = device.dense_copy(array, like)
    workspace = device.workspace(launch.workspace, like) if launch.workspace else None
    launch.bind(packed(sources), packed(results), workspace, *extras)()
    device.submit(like)
    return results
