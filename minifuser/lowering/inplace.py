"""Whether a kernel may write an input that it also reads."""

from minifuser.ir.graph import topological
from minifuser.lowering.body import Body
from minifuser.specialize.signature import Buffer


def can_write_in_place(body: Body, buffer: Buffer) -> bool:
    """True if the old value of each element matters only to the thread that writes the new one."""
    (write,) = (store for store in body.stores if store.buffer is buffer)
    reads = {load for load in body.having("load") if load.buffer is buffer}
    is_scatter = len(write.operands) > 1  # two threads may be given one place
    if any(read.index != write.index or write.mask or is_scatter for read in reads):
        return False
    if len(write.axes) == len(body.axes):
        return True
    # Many threads read each element, so only stores made by the writing thread may depend on it.
    for sink in (*body.stores, *body.having("reduce")):
        if not reads.isdisjoint(topological(sink.operands)):
            same_thread = sink.axes == write.axes and (sink in body.deferred) == (write in body.deferred)
            if sink.op != "store" or not same_thread:
                return False
    return True
