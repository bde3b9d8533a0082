import pytest

from omnistage_operator.images import Images
from tests.operator.clusters import document, pod_of, rendered

OLD, NEW = f"sha256:{'1' * 64}", f"sha256:{'2' * 64}"


@pytest.mark.parametrize(
    ("generation", "asked", "version"),
    [(1, None, f"1@{OLD}"), (2, None, f"2@{NEW}"), (2, "1", f"1@{OLD}"), (2, "2", f"2@{NEW}"), (2, "3", "3")],
)
def test_a_new_operators_images_come_with_the_next_edit_unless_the_spec_names_a_version(
    generation, asked, version
):
    pipeline = document("a", spec={"runtimeVersion": asked})
    pipeline["metadata"]["generation"] = generation
    pipeline["status"] = {"runtime": {"version": "1", "generation": 1, "digests": {"worker-python": OLD}}}
    objects = rendered(pipeline, images=Images(tag="2", digests={"worker-python": NEW}))
    assert pod_of(objects, "a")["spec"]["containers"][0]["image"] == f"omnistage/worker-python:{version}"
