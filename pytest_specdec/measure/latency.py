"""How long one pass takes, by the number of tokens in it."""

from statistics import median

from pytest_specdec.errors import RequestError
from pytest_specdec.measure.arm import Arm
from pytest_specdec.measure.pool import Server
from pytest_specdec.measure.supervisor import Supervisor

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_REPEATS = 3
_TEXT = "A river runs down to the sea, and the boats follow it past farms and towns. "


def pass_latencies(supervisor: Supervisor, arm: Arm) -> tuple[dict[int, float], int]:
    """Median ms to prefill so many tokens in one pass; and the tokens generated to find out."""

    def probe(server: Server) -> tuple[dict[int, float], int]:
        endpoint = server.endpoint
        ids = endpoint.encode(_TEXT * 20)
        times: dict[int, list[float]] = {
            size: [] for size in _SIZES if size < min(len(ids), arm.cell.setup.decoding.ctx - 1)
        }
        for _ in range(_REPEATS):
            for size, own in times.items():
                own.append(endpoint.continue_greedily(ids[:size], 1).prefill_ms)
        return {
            size: max(median(own), 1e-3) for size, own in times.items()
        }, endpoint.untimed_tokens

    try:
        return supervisor.attempt(arm, probe)
    except RequestError:
        return {}, 0
    finally:
        supervisor.pool.close()
