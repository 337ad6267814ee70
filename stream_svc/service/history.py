"""The lists of incidents and cards, from a state folder or a running service."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from stream_svc.model.errors import InputError
from stream_svc.model.options import AnalysisOptions
from stream_svc.state.copy import read_copy
from stream_svc.state.history.incidents import IncidentHistory
from stream_svc.state.history.query import parse_query
from stream_svc.state.store import INCIDENTS

TIMEOUT_S = 30


def history_in(folder: Path, filters: Mapping[str, str]) -> dict[str, Any]:
    query = parse_query(filters, time.time())
    history = IncidentHistory(AnalysisOptions(), on_disk=True)
    history.load(read_copy(folder, INCIDENTS), time.time())
    lists: dict[str, Any] = msgspec.json.decode(history.incidents_json(query))
    lists |= msgspec.json.decode(history.cards_json())
    del lists["retention_days"]  # an option of the service, which the folder does not hold
    return lists


def history_at(url: str, filters: Mapping[str, str]) -> dict[str, Any]:
    parse_query(filters, time.time())

    async def fetch() -> dict[str, Any]:
        lists: dict[str, Any] = {}
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session:
            for route, parameters in (("incidents", filters), ("cards", {})):
                async with session.get(f"{url.rstrip('/')}/api/v1/{route}", params=parameters) as response:
                    if not response.ok:
                        raise InputError(
                            f"{url}: answers {response.status} for /api/v1/{route}; "
                            "only `run` and `aggregate` keep a history"
                        )
                    lists |= msgspec.json.decode(await response.read(), type=dict[str, Any])
        return lists

    try:
        return asyncio.run(fetch())
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError) as error:
        raise InputError(f"{url}: gives no history: {str(error) or 'no answer in time'}") from error
