"""Check that all replicas hold the same weights: python examples/collective_rpc.py [http://localhost:8000]"""

import sys

from omnistage.client import Control

for replica in Control(*sys.argv[1:2]).collective_rpc("weights_checksum"):
    for rank in replica.result:
        print(replica.stage, replica.replica, f"rank {rank['rank']}:", rank["result"])
