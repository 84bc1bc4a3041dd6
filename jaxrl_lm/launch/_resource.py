"""Reads what the cloud says about a TPU VM or a queued resource."""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl_lm.errors import UserError
from jaxrl_lm.launch._gcloud import Labels, Place, Rental
from jaxrl_lm.launch._shell import CommandError, capture

Json = Mapping[str, Any]


class Condition(enum.Enum):
    QUEUED = enum.auto()  # There is no telling for how long.
    BUSY = enum.auto()  # Being created, repaired or restarted.
    READY = enum.auto()
    PREEMPTED = enum.auto()
    FAILED = enum.auto()
    WITHDRAWN = enum.auto()  # Somebody is deleting it, or has stopped it.


_OF_NODE = {
    "READY": Condition.READY,
    "PREEMPTED": Condition.PREEMPTED,
    "TERMINATED": Condition.PREEMPTED,
    "DELETING": Condition.WITHDRAWN,
    "STOPPED": Condition.WITHDRAWN,
}


@dataclasses.dataclass(frozen=True)
class Resource:
    condition: Condition
    state: str  # In the cloud's words.
    queued: bool
    nodes: Sequence[str]
    accelerator: str
    spot: bool
    labels: Labels
    hosts: int  # Of all nodes together.

    def __str__(self) -> str:
        size = f"{len(self.nodes)} x " * (len(self.nodes) > 1) + self.accelerator
        return f"{size}{', spot' * self.spot}{', queued' * self.queued}, {self.state}"

    def check_is(self, place: Place, rental: Rental) -> None:
        wanted = (rental.tpu.cloud_name, rental.slices, rental.spot, rental.is_queued)
        if (self.accelerator, len(self.nodes), self.spot, self.queued) != wanted:
            raise UserError(
                f"{place.name} exists ({self}), and is not a {rental}. Change the options or --name, or delete it "
                f"with {place.hint('delete')}."
            )


def look(place: Place, labels: Labels | None = None) -> Resource | None:
    """With `labels`, a TPU that has the name but other labels counts as none."""
    found = _find(place)
    return found if found and labels in (None, found.labels) else None


def _find(place: Place) -> Resource | None:
    requests, nodes = ({_last(x["name"]): x for x in _listed(command)} for command in place.listings())
    if request := requests.get(place.name):
        return _queued(request, nodes)
    if not (node := nodes.get(place.name)):
        return None
    state = node.get("state", "UNKNOWN")
    return _resource(_OF_NODE.get(state, Condition.BUSY), state, None, [place.name], node, [node])


def _listed(command: Sequence[str]) -> list[Json]:
    try:
        return list(json.loads(capture(command)))
    except ValueError as error:
        raise CommandError(f"gcloud's list of TPUs is not JSON: {error}") from error


def _queued(request: Json, nodes: Mapping[str, Json]) -> Resource:
    spec, status = request["tpu"]["nodeSpec"][0], request.get("state", {})
    names = [x["nodeId"] for x in request["tpu"]["nodeSpec"] if x.get("nodeId")]
    if many := spec.get("multisliceParams"):
        names = [f"{many.get('nodeIdPrefix') or _last(request['name'])}-{i}" for i in range(many["nodeCount"])]
    found, state = [nodes[name] for name in names if name in nodes], status.get("state", "UNKNOWN")
    if state == "ACTIVE":
        # Nodes vanish before the request says why, so only the request can say that they were withdrawn.
        states = [nodes.get(name, {}).get("state", "UNKNOWN") for name in names]
        conditions = {_OF_NODE.get(x) for x in states}
        condition = Condition.READY if conditions == {Condition.READY} else Condition.BUSY
        condition = Condition.PREEMPTED if Condition.PREEMPTED in conditions else condition
        state = next((x for x in states if x != "READY"), state)
    elif state in ("SUSPENDING", "SUSPENDED"):
        # A request cannot be deleted while it is being suspended.
        settled = Condition.PREEMPTED if state == "SUSPENDED" else Condition.BUSY
        condition = Condition.WITHDRAWN if status.get("stateInitiator") == "USER" else settled
    else:
        condition = {"FAILED": Condition.FAILED, "DELETING": Condition.WITHDRAWN}.get(state, Condition.QUEUED)
        if why := status.get("failedData", {}).get("error", {}).get("message"):
            state = f"{state}: {why}"
    return _resource(condition, state, request, names, spec["node"], found)


def _resource(
    condition: Condition, state: str, request: Json | None, names: Sequence[str], node: Json, found: Sequence[Json]
) -> Resource:
    scheduling = node.get("schedulingConfig", {})
    spot = "spot" in (request or {}) or bool(scheduling.get("spot") or scheduling.get("preemptible"))
    # A worker has an endpoint in each of its networks.
    hosts = sum(len(x.get("networkEndpoints", ())) // max(len(x.get("networkConfigs", ())), 1) for x in found)
    accelerator, labels = _last(node.get("acceleratorType", "TPU")), Labels.read(node.get("labels", {}))
    return Resource(condition, state, request is not None, names, accelerator, spot, labels, hosts)


def _last(path: str) -> str:
    return path.rpartition("/")[2]
