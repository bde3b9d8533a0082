"""How a replica's nodes find each other, on real sockets."""

import asyncio
import socket

import pytest

from omnistage.lifetime import Lifetime
from omnistage.transport.ports import reserve_port
from omnistage.worker.group import GroupFollower, GroupLeader


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def test_only_the_groups_own_nodes_join_and_none_starts_before_all_have(tmp_path, caplog):
    port, file = reserve_port("127.0.0.1"), tmp_path / "leader"
    file.write_text("")
    leader = GroupLeader(3, "ours", "127.0.0.1", port, Lifetime())
    gathering = asyncio.create_task(leader.gather())
    stranger = asyncio.create_task(GroupFollower(3, 2, "another's", file).join())
    impatient = asyncio.create_task(GroupFollower(3, 1, "ours", file).join())
    await asyncio.sleep(0)
    file.write_text(f"127.0.0.1:{port}")
    await until(lambda: "is no missing node" in caplog.text and leader.activity == "waiting for node 2")
    assert not any(task.done() for task in (gathering, stranger, impatient))
    stranger.cancel()
    impatient.cancel()
    await until(lambda: leader.activity == "waiting for node 1, 2")

    followers = [GroupFollower(3, rank, "ours", file) for rank in (1, 2)]
    nodes = await asyncio.gather(gathering, *(follower.join() for follower in followers))
    assert [(node.rank, node.count, node.leader) for node in nodes] == [(n, 3, "127.0.0.1") for n in range(3)]
    (ports,) = {node.ports for node in nodes}
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports.rendezvous)).close()


def test_a_rank_outside_the_group_is_refused(tmp_path):
    with pytest.raises(ValueError, match="--node-rank is 2, but the stage has `nodes: 2`"):
        GroupFollower(2, 2, "ours", tmp_path)
