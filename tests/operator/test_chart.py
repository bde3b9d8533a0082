import json
import subprocess
from pathlib import Path

import pytest
import yaml

from e2e.cluster.tools import tool
from omnistage.cli.cluster import operator
from omnistage.spec.crd import custom_resource_definition
from omnistage.version import __version__
from omnistage_operator.client.kinds import OWNED

CHART = Path(__file__).parents[2] / "charts/omnistage"


def helm(*arguments, values=None):
    command = [tool("helm"), *arguments, CHART, "-f", "-"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True, timeout=60)


def template(kind, **values):
    result = helm("template", "123", values=values)
    assert result.returncode == 0, result.stderr
    return [obj for obj in yaml.safe_load_all(result.stdout) if obj and obj["kind"] == kind]


def test_the_chart_lints_and_renders_the_same_twice():
    lint = helm("lint", "--strict")
    assert lint.returncode == 0, lint.stdout
    assert helm("template").stdout == helm("template").stdout != ""


def test_the_crd_is_the_generated_one_and_outlives_the_release():
    (crd,) = template("CustomResourceDefinition")
    assert crd["spec"] == custom_resource_definition()["spec"]
    assert crd["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert template("CustomResourceDefinition", crd={"install": False}) == []


def test_the_operator_may_write_what_it_owns_and_read_no_secret():
    (role,) = template("ClusterRole", autoscaling={"provider": "external"})
    rights = {
        (resource, verb) for rule in role["rules"] for resource in rule["resources"] for verb in rule["verbs"]
    }
    assert {resource for resource, verb in rights if verb == "delete"} == {
        "pods",
        *(kind.plural for kind in OWNED),
    }
    assert not {word for right in rights for word in right} & {"*", "escalate", "bind"}
    assert {verb for resource, verb in rights if resource == "secrets"} == {"create"}


def test_with_named_namespaces_it_has_no_rights_elsewhere():
    assert template("ClusterRole", watchNamespaces=["a", "1"], autoscaling={"provider": "keda"}) == []
    (for_metrics,) = template("ClusterRole", watchNamespaces=["a", "1"])
    assert all(len(rule["resourceNames"]) == 1 for rule in for_metrics["rules"])
    bindings = template("RoleBinding", watchNamespaces=["a", "1"])
    assert {binding["metadata"]["namespace"] for binding in bindings} == {"a", "1", "default"}
    (in_its_own,) = template("Role")
    assert [rule["resources"] for rule in in_its_own["rules"]] == [["leases"], ["pods"]]


def test_on_openshift_it_names_no_user():
    assert "65532" in helm("template").stdout
    assert "65532" not in helm("template", "--api-versions=security.openshift.io/v1").stdout


def test_values_reach_the_operators_command():
    images = {"registry": "r.example:5000/o", "pullPolicy": "Never", "pullSecrets": ["key"]}
    images["digests"] = {"operator": f"sha256:{'1' * 64}", "gateway": f"sha256:{'2' * 64}"}
    (deployment,) = template(
        "Deployment", images=images, watchNamespaces=["a"], operator={"nodeSelector": {"a": "1"}}
    )
    pod = deployment["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"a": "1"}
    assert pod["containers"][0]["image"] == f"r.example:5000/o/operator:{__version__}@sha256:{'1' * 64}"
    assert operator.make_context("operator", pod["containers"][0]["command"][2:]).params == {
        "registry": "r.example:5000/o",
        "tag": __version__,
        "pull_policy": "Never",
        "pull_secrets": ("key",),
        "namespaces": ("a",),
        "digests": {"gateway": f"sha256:{'2' * 64}"},
        "health_port": 8000,
        "pod": "$(POD_NAME)",
        "provider": "auto",
        "metrics_api": (8443, "omnistage:default:123:metrics-api"),
        "operator_namespace": "default",
        "operator_service": "123-operator",
    }


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"image": {}}, "image"),
        ({"images": {"pullPolicy": "always"}}, "pullPolicy"),
        ({"images": {"tag": 1.10}}, "tag"),
        ({"images": {"digests": {"gateway": "latest"}}}, "gateway"),
        ({"autoscaling": {"provider": "hpa"}}, "provider"),
    ],
)
def test_the_schema_refuses_a_slip(values, word):
    result = helm("template", values=values)
    assert result.returncode == 1
    assert word in result.stderr
