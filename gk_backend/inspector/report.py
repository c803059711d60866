from __future__ import annotations

import contextlib
from types import SimpleNamespace as NS

from gk_backend.pipeline import trace


@contextlib.contextmanager
def record():
    report = NS(graphs=[])

    def listen(t):
        p = t.program
        calls = [NS(op=v.attrs["target"], reason=v.attrs["reason"]) for v in p.values().values() if "reason" in v.attrs]
        kernels = [NS(name=u.kernel.name, source=trace.source_of(u)) for u in p.units]
        report.graphs.append(
            NS(
                kind=t.kind,
                library_calls=calls,
                launches=len(p.launches),
                kernels=kernels,
                peak_bytes=p.peak_bytes,
                program=p,
                texts=t.texts,
            )
        )

    trace.listeners.append(listen)
    try:
        yield report
    finally:
        trace.listeners.remove(listen)
