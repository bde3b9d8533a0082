from omnistage.discovery import ready_endpoints


def slice_(family, *endpoints, stage="think"):
    return {
        "metadata": {"labels": {"omnistage.io/stage": stage}},
        "addressType": family,
        "ports": [{"name": "http", "port": 8000}, {"name": "streams", "port": 7000}],
        "endpoints": [
            {"addresses": [address], "targetRef": {"uid": pod}, "conditions": conditions}
            for pod, address, conditions in endpoints
        ]
        or None,
    }


def test_each_ready_pod_is_found_once():
    slices = [
        slice_("IPv6", ("a", "fd00::1", {}), ("d", "fd00::4", {"ready": True})),
        slice_("IPv4", ("a", "10.0.0.1", {}), ("b", "10.0.0.2", {"ready": False})),
        slice_("IPv4", ("c", "10.0.0.3", {"ready": True, "terminating": True})),
        slice_("IPv4", stage="speak"),
    ]
    assert ready_endpoints(slices) == {"think": {"10.0.0.1:7000", "[fd00::4]:7000"}}
