"""The CUDA side, through the real cuda-bindings, against the stand-in for the driver's library."""

import re
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.card import call
from support.scale_kernel import scale_arguments, scale_program, scale_values, scaled
from support.stand_in import has_real_driver, on_stand_in, run_forked

import boxlift
from boxlift.core.elements import MapDataType
from boxlift.core.errors import DriverError, InputError, TensorMapError
from boxlift.core.launch_spec import LaunchSpec
from boxlift.core.tiled_map import Box, TiledMap
from boxlift.runtime import CudaDriver, Launcher, Program
from boxlift.runtime.cuda_device import open_device
from boxlift.runtime.parameters import allocate_slots
from boxlift.sanitizer.cuda.status import Status

ROWS, COLUMNS = 20, 72
GET_CONTEXT, ENCODE, LAUNCH = "cuCtxGetCurrent", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"


class Address:
    """All that the CUDA side may ask of a tensor."""

    def __init__(self, address):
        self.data_ptr = lambda: address


def addresses(x=0x7F00_0001_0000, bias=0x7F00_0002_0000, out=0x7F00_0003_0000, scale=1.5):
    return [Address(x), Address(bias), scale, Address(out)]


def scale_launcher(**keywords):
    return Launcher(scale_program(), scale_arguments(ROWS, COLUMNS, **keywords))


def idle_launcher(static=0, shared=0, grid=(1, 1, 1), cluster=None, chip="sm_90a"):
    """A kernel with no parameters that only takes up shared memory."""
    body = f".shared .align 4 .b8 tile[{static}]; st.volatile.shared.u32 [tile], 1;" if static else ""
    ptx = f".version 8.8\n.target {chip}\n.address_size 64\n.visible .entry idle()\n{{ {body} ret; }}\n"
    return Launcher(Program("idle", ptx, LaunchSpec("idle", (), grid, (1, 1, 1), cluster, shared), str), [])


def driver(device=0, stream=0):
    return CudaDriver(device, lambda: stream)


def calls_made(cuda, action):
    cuda.calls.clear()
    action()
    return list(cuda.calls)


@on_stand_in
def test_the_kernel_computes_what_numpy_does(cuda):
    launcher, gpu = scale_launcher(), driver()
    for seed in range(2):
        values = scale_values(ROWS, COLUMNS, scale=seed - 0.3, seed=seed)
        launcher(gpu, values)
        np.testing.assert_array_equal(values[3], scaled(values))
    assert len(cuda.launches) == 2


@on_stand_in
def test_the_driver_receives_the_geometry_and_every_parameter(cuda):
    cuda.runs_kernels = False
    scale_launcher(pitch=80, offset_bytes=32)(driver(), addresses(scale=-2.25))
    (launch,) = cuda.launches
    assert (launch.entry, launch.grid, launch.block) == ("scale", (3, 3, 1), (32, 8, 1))
    assert (launch.cluster, launch.shared) == (None, 2048)
    box = Box(MapDataType.F32, (32, 8), swizzle=128)
    assert launch.parameters == (
        struct.pack("<f", -2.25),
        TiledMap(box, 0x7F00_0001_0020, (72, 20), (320,)),
        struct.pack("<Q", 0x7F00_0002_0000),
        struct.pack("<i", 72),
        TiledMap(box, 0x7F00_0003_0020, (72, 20), (320,)),
    )


@on_stand_in
def test_a_launch_is_dependent_only_where_a_graph_can_hold_it(cuda):
    cuda.runs_kernels = False
    for cuda.version in (12020, 12030):
        Launcher(replace(scale_program(), dependent=True), scale_arguments(ROWS, COLUMNS))(
            driver(), addresses()
        )
    assert [launch.dependent for launch in cuda.launches] == [False, True]


@on_stand_in
def test_every_field_of_a_map_reaches_the_driver(cuda):
    maps = [
        TiledMap(Box(MapDataType.F64, (2,)), 16, (2**31,), ()),
        TiledMap(Box(MapDataType.BF16, (16, 9), 32, "nan", 64, 0, (1, 3)), 2**46, (5, 7), (2**39,)),
        TiledMap(Box(MapDataType.U8, (16, 2, 3), 64, "zero", 128, 16), 64, (16, 4, 5), (16, 64)),
        TiledMap(
            Box(MapDataType.TF32, (8, 1, 2, 3, 4), 32, "zero", 256, 32), 32, (8,) * 5, (32, 64, 96, 128)
        ),
    ]
    for tiled, slot in zip(maps, allocate_slots([128] * len(maps)), strict=True):
        driver().map_encoder(replace(tiled, address=0), slot)(tiled.address)
    assert cuda.maps == maps


@on_stand_in
def test_nothing_waits_or_allocates_and_a_repeat_only_launches(cuda):
    cuda.runs_kernels = False
    cuda.push_contexts(0)
    launcher, gpu = scale_launcher(), driver()
    launcher(gpu, addresses())
    assert [name for name in cuda.calls if "Synchronize" in name or "Mem" in name or "Event" in name] == []
    assert calls_made(cuda, lambda: launcher(gpu, addresses(scale=3.0))) == [GET_CONTEXT, LAUNCH]
    assert cuda.launches[-1].parameters[0] == struct.pack("<f", 3.0)


@on_stand_in
def test_only_a_map_whose_tensor_moved_is_encoded_again(cuda):
    cuda.runs_kernels = False
    launcher, gpu = scale_launcher(), driver()
    launcher(gpu, addresses(x=0x1000, bias=0x2000, out=0x3000))
    launcher(gpu, addresses(x=0x1000, bias=0x2004, out=0x3000))
    launcher(gpu, addresses(x=0x1000, bias=0x2004, out=0x4000))
    assert [tiled.address for tiled in cuda.maps] == [0x1000, 0x3000, 0x4000]
    _, source, bias, _, result = cuda.launches[-1].parameters
    assert (source.address, bias, result.address) == (0x1000, struct.pack("<Q", 0x2004), 0x4000)


@on_stand_in
def test_a_misaligned_address_is_refused_and_leaves_no_stale_map(cuda):
    cuda.runs_kernels = False
    launcher, gpu = scale_launcher(), driver()
    launcher(gpu, addresses(x=0x1000, out=0x3000))
    with pytest.raises(TensorMapError) as caught:
        launcher(gpu, addresses(x=0x5000, out=0x3008))
    assert caught.value.rules == ("ADDR-16",)
    launcher(gpu, addresses(x=0x1000, out=0x3000))
    assert len(cuda.launches) == 2
    assert cuda.launches[1] == cuda.launches[0]


@on_stand_in
def test_each_launch_asks_for_the_stream(cuda):
    streams = [cuda.create_stream(), 0, cuda.create_stream()]
    launcher, gpu = idle_launcher(), CudaDriver(0, iter(streams).__next__)
    for _ in streams:
        launcher(gpu, [])
    assert [launch.stream for launch in cuda.launches] == streams


@pytest.mark.parametrize("stack", [[], [0], [1], [0, 1]], ids=["none", "own", "other", "other-over-own"])
@on_stand_in
def test_the_threads_context_is_borrowed_only_if_need_be_and_restored(cuda, stack):
    cuda.runs_kernels = False
    cuda.push_contexts(*stack)
    scale_launcher()(driver(), addresses())
    assert [launch.device for launch in cuda.launches] == [0]
    assert cuda.context_stack == stack
    assert ("cuCtxPushCurrent" in cuda.calls) == (stack != [0])


@on_stand_in
def test_a_module_is_loaded_once_on_each_device(cuda):
    cuda.runs_kernels = False
    streams = [cuda.create_stream(0), cuda.create_stream(1)]
    shared = scale_launcher()
    for launcher in (shared, scale_launcher(pitch=80), shared):
        for device in (0, 1):
            launcher(driver(device, streams[device]), addresses())
    assert [(launch.device, launch.stream) for launch in cuda.launches] == list(enumerate(streams)) * 3
    assert cuda.calls.count("cuModuleLoadDataEx") == cuda.calls.count("cuDevicePrimaryCtxRetain") == 2


@on_stand_in
def test_threads_that_share_a_launcher_keep_their_own_parameters(cuda):
    cuda.runs_kernels = False
    sys.setswitchinterval(1e-5)
    local, ready = threading.local(), threading.Barrier(4)
    launcher, gpu = scale_launcher(), CudaDriver(0, lambda: local.stream)

    def work(thread):
        local.stream = cuda.create_stream()
        ready.wait()
        numbers = range(100 * thread, 100 * thread + 60)
        for number in numbers:
            launcher(gpu, addresses(x=number << 8, bias=number << 12, out=number << 16, scale=number))
        assert cuda.context_stack == []
        return [(local.stream, number, number << 8, number << 12, number << 16) for number in numbers]

    with ThreadPoolExecutor(4) as pool:
        expected = [row for rows in pool.map(work, range(1, 5)) for row in rows]
    found = [
        (launch.stream, *struct.unpack("<f", scale), x.address, *struct.unpack("<Q", bias), out.address)
        for launch in cuda.launches
        for scale, x, bias, _, out in [launch.parameters]
    ]
    assert sorted(found) == sorted(expected)
    assert cuda.calls.count("cuModuleLoadDataEx") == 1


@on_stand_in
def test_a_loaded_kernel_can_be_captured_with_new_addresses_and_a_new_launcher(cuda):
    stream = cuda.create_stream()
    launcher, gpu = scale_launcher(), driver(stream=stream)
    first, *captured = (scale_values(ROWS, COLUMNS, seed + 2.0, seed) for seed in range(3))
    launcher(gpu, first)
    call("cuStreamBeginCapture", stream, open_device(0).cuda.CUstreamCaptureMode(0))
    cuda.calls.clear()
    launcher(gpu, captured[0])
    scale_launcher()(gpu, captured[1])
    assert all(
        re.fullmatch(r"cu(Ctx\w+Current|Func\w+|TensorMap\w+|LaunchKernelEx)", name) for name in cuda.calls
    )
    graph = call("cuGraphInstantiate", call("cuStreamEndCapture", stream), 0)
    assert all(np.isnan(values[3]).all() for values in captured)
    call("cuGraphLaunch", graph, stream)
    for values in captured:
        np.testing.assert_array_equal(values[3], scaled(values))


@pytest.mark.parametrize(
    ("static", "shared", "opts_in"),
    [(0, 49152, False), (0, 49153, True), (1024, 48128, False), (1024, 48129, True), (1024, 231424, True)],
)
@on_stand_in
def test_the_opt_in_counts_static_shared_memory(cuda, static, shared, opts_in):
    idle_launcher(static, shared)(driver(), [])
    assert cuda.launches[0].shared == shared
    assert ("cuFuncSetAttribute" in cuda.calls) == opts_in


@on_stand_in
def test_a_smaller_opt_in_does_not_undo_a_larger_one(cuda):
    large, small, gpu = idle_launcher(shared=200_000), idle_launcher(shared=60_000), driver()
    for launcher in (large, small, large):
        launcher(gpu, [])
    assert [launch.shared for launch in cuda.launches] == [200_000, 60_000, 200_000]


@on_stand_in
def test_too_much_shared_memory_names_both_parts(cuda):
    with pytest.raises(InputError, match="1024 static and 231425 dynamic"):
        idle_launcher(1024, 231425)(driver(), [])
    assert cuda.context_stack == []


@on_stand_in
def test_a_card_has_its_own_sms_and_shared_memory(cuda):
    cuda.capabilities, cuda.multiprocessors = [(12, 0)], 84
    gpu = driver()
    assert (gpu.target.name, gpu.target.multiprocessors) == ("sm_120a", 84)
    idle_launcher(shared=99 * 1024, chip="sm_120a")(gpu, [])
    assert cuda.launches[0].shared == 99 * 1024
    with pytest.raises(InputError, match="at most 101376 bytes of shared memory on sm_120a"):
        idle_launcher(shared=99 * 1024 + 1, chip="sm_120a")(gpu, [])


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (10, 3), (12, 0), (12, 1)])
@on_stand_in
def test_bit_85_is_cleared_only_on_blackwell_for_tensors_that_span_under_128_kib(cuda, capability):
    cuda.capabilities = [capability]
    for dims, strides, is_small in [
        ((32767,), (), True),
        ((32768,), (), False),
        ((4, 2), (131040,), True),
        ((4, 2), (131056,), False),
        ((64, 1), (2**30,), True),
        ((64, 2**20), (0,), True),
    ]:
        (slot,) = allocate_slots([128])
        tiled = TiledMap(Box(MapDataType.F32, (4, 1)[: len(dims)]), 0, dims, strides)
        encode = driver().map_encoder(tiled, slot)
        for address in (0x1000, 0x2000):
            encode(address)
            # The stand-in sets every bit of a map's first words.
            cleared = 1 << 21 if is_small and capability != (9, 0) else 0
            assert struct.unpack_from("<3Q", slot.memory) == (2**64 - 1, 2**64 - 1 - cleared, 2**64 - 1)


@pytest.mark.parametrize(("cluster", "opts_in"), [((2, 1, 3), False), ((4, 2, 1), False), ((4, 4, 1), True)])
@on_stand_in
def test_clusters(cuda, cluster, opts_in):
    cuda.runs_kernels = False
    idle_launcher(grid=(8, 4, 3), cluster=cluster)(driver(), [])
    assert (cuda.launches[0].grid, cuda.launches[0].cluster) == ((8, 4, 3), cluster)
    assert ("cuFuncSetAttribute" in cuda.calls) == opts_in


@on_stand_in
def test_a_recording_has_no_counters_and_no_arguments(cuda):
    cuda.runs_kernels = False
    with boxlift.record() as log:
        scale_launcher()(driver(), addresses())
    (launch,) = log.launches
    assert (launch.grid, launch.ptx) == (cuda.launches[0].grid, cuda.launches[0].ptx)
    assert (launch.counters, launch.args) == (None, None)


@pytest.mark.parametrize(
    "name",
    [
        "cuInit",
        "cuDevicePrimaryCtxRetain",
        GET_CONTEXT,
        "cuCtxPushCurrent",
        "cuModuleLoadDataEx",
        "cuFuncGetAttribute",
        ENCODE,
        LAUNCH,
    ],
)
@on_stand_in
def test_a_failure_names_the_call_restores_the_context_and_can_be_retried(cuda, name):
    cuda.runs_kernels = False
    cuda.push_contexts(1)
    cuda.fail[name] = Status.OUT_OF_MEMORY
    launcher = scale_launcher()
    with pytest.raises(DriverError) as caught:
        launcher(driver(), addresses())
    assert str(caught.value).startswith(f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY (out of memory)")
    assert (cuda.context_stack, cuda.launches) == ([1], [])
    cuda.fail.clear()
    launcher(driver(), addresses())
    assert len(cuda.launches) == 1


@on_stand_in
def test_an_unknown_entry_is_named(cuda):
    program = scale_program()
    program = replace(program, spec=replace(program.spec, entry="absent"))
    with pytest.raises(DriverError, match=r"cuModuleGetFunction failed with CUDA_ERROR_NOT_FOUND .* absent"):
        Launcher(program, scale_arguments(ROWS, COLUMNS))(driver(), addresses())


@pytest.mark.parametrize(
    ("capabilities", "device", "message"),
    [
        ([], 0, "cuInit failed with CUDA_ERROR_NO_DEVICE"),
        ([(9, 0)], 1, "no CUDA device 1: the driver sees 1"),
        ([(9, 0), (8, 0)], 1, "CUDA device 1 is sm_80"),
        ([(11, 0)], 0, "sm_120, sm_121, but CUDA device 0 is sm_110"),
    ],
)
@on_stand_in
def test_a_missing_or_unsuitable_gpu(cuda, capabilities, device, message):
    cuda.capabilities = capabilities
    with pytest.raises(DriverError, match=message):
        driver(device)
    assert "cuDevicePrimaryCtxRetain" not in cuda.calls


@on_stand_in
def test_a_value_that_is_no_array(cuda):
    values = scale_values(ROWS, COLUMNS)
    values[1] = None
    with pytest.raises(
        InputError, match="value 1 of scale must be a NumPy array or a torch tensor, got None"
    ):
        scale_launcher()(driver(), values)


@pytest.mark.skipif(sys.platform != "linux" or has_real_driver(), reason="needs Linux with no NVIDIA driver")
@pytest.mark.parametrize(
    ("hidden", "message"),
    [({}, "the NVIDIA driver's library could not be loaded"), ({"cuda.bindings": None}, "cuda-bindings")],
    ids=["driver", "bindings"],
)
def test_a_missing_library_is_a_driver_error(hidden, message):
    def body():
        sys.modules.update(hidden)
        with pytest.raises(DriverError, match=message):
            driver()

    run_forked(body)
