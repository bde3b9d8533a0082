"""Which of a pipeline's objects can go."""

from omnistage_operator.kinds import CONFIG_MAP, Object, title_of
from omnistage_operator.observed import Observed, stage_of, stages_needed_by


def leftovers(rendered: list[Object], observed: Observed) -> list[Object]:
    """Objects that the spec no longer asks for."""
    wanted = {title_of(obj) for obj in rendered}
    return [obj for obj in observed.owned if title_of(obj) not in wanted]


def prunable(rendered: list[Object], observed: Observed) -> list[Object]:
    """Leftovers that no gateway routes to and no pod mounts, counting pods that drain or are yet to be."""
    templates = list(observed.templates_in_use())
    routed = {stage for template in templates for stage in stages_needed_by(template)}
    mounted = {
        volume["configMap"].get("name")
        for template in templates
        for volume in template["spec"].get("volumes", [])
        if "configMap" in volume
    }
    staying = {stage_of(obj) for obj in rendered}

    def is_used(obj: Object) -> bool:
        if obj["kind"] == CONFIG_MAP.name:
            return obj["metadata"]["name"] in mounted
        return stage_of(obj) in routed - staying

    unused = (obj for obj in leftovers(rendered, observed) if not is_used(obj))
    return [obj for obj in unused if not obj["metadata"].get("deletionTimestamp")]
