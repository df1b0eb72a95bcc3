"""The passes that keep activations and the optimizer's state on the host."""

from passes.ir import OPAQUE, State, Type
from passes.rewrites.offload.activations import OffloadActivations
from passes.rewrites.offload.optimizer import OffloadOptimizer
from tests.support.text_ir import lines, program, show

STATE = {name: State("optimizer") for name in "mn"}


def test_a_value_leaves_after_its_last_block_and_comes_back_a_block_early():
    before = """
        F[0] a = f(x)
        F[0] b = g(a)
        F[0] c = h(b)
        F[0] d = add(c, a)
        BW[0] dc, _ = add_grad(c, a, dd) {forward=3}
        BW[0] db = h_grad(b, dc) {forward=2}
        BW[0] da = g_grad(a, db) {forward=1}
    """
    after = """
        F[0] a = f(x)
        F[0] b = g(a)
        F[0] c = h(b)
        F[0] b@HOST = offload(b)
        F[0] d = add(c, a)
        F[0] a@HOST = offload(a)
        BW[0] b@COMING = prefetch(b@HOST)
        BW[0] dc, _ = add_grad(c, a, dd)
        BW[0] b@BACK = reload(b@COMING)
        BW[0] a@COMING = prefetch(a@HOST)
        BW[0] db = h_grad(b@BACK, dc)
        BW[0] a@BACK = reload(a@COMING)
        BW[0] da = g_grad(a@BACK, db)
    """
    offload = OffloadActivations(keys={0, 1, 2}, blocks={n: n for n in range(4)})
    assert show(offload(program(before, ranks=1)).ops) == lines(after)


def test_no_copy_comes_between_a_stack_and_its_user():
    before = """
        F[0] a = f(x)
        F[0] b = g(a)
        BW[0] stack = if(x)
        BW[0] db = h_grad(dc) {forward=1}
        BW[0] da = if_grad(a, stack, db) {forward=0}
    """
    graph = program(before, ranks=1, types={"stack": Type(OPAQUE)})
    types = [op.type for op in OffloadActivations({0}, {0: 0, 1: 1})(graph).ops]
    assert types[-5:] == ["prefetch", "reload", "if", "h_grad", "if_grad"]


def test_a_bucket_arrives_during_the_one_before_but_passes_no_gate():
    before = """
        update m = accumulate(m, g)
        update skip_if(flag)
        update v, m = momentum_(v, g, m)
        update w, n = momentum_(w, g, n)
    """
    after = """
        update[0] m@COMING = prefetch(m)
        update[0] m@BACK = reload(m@COMING)
        update[0] m@BACK = accumulate(m@BACK, g)
        update[0] m = offload_into(m, m@BACK)
        update[0] skip_if(flag)
        update[0] m@COMING.1 = prefetch(m)
        update[0] m@BACK.1 = reload(m@COMING.1)
        update[0] n@COMING = prefetch(n)
        update[0] v, m@BACK.1 = momentum_(v, g, m@BACK.1)
        update[0] m = offload_into(m, m@BACK.1)
        update[0] n@BACK = reload(n@COMING)
        update[0] w, n@BACK = momentum_(w, g, n@BACK)
        update[0] n = offload_into(n, n@BACK)
    """
    graph = program(before.replace("update", "update[0]"), "v w", ranks=1, state=STATE)
    offloaded = OffloadOptimizer(bucket_bytes=0)(graph)
    assert show(offloaded.ops) == lines(after)
    assert [name for name, state in offloaded.state.items() if state.on_host] == ["m", "n"]


def test_state_that_a_task_reads_stays_on_the_device():
    graph = program("F[0] a = f(x, m)\nupdate[0] m, n = g_(m, n)", ranks=1, state=STATE)
    assert [name for name, x in OffloadOptimizer(0)(graph).state.items() if x.on_host] == ["n"]
