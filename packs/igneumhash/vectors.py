"""The public known answers that the gate needs: in epoch 0, at each version's own sizes.

Figures from igneum-network/igneum at 9c85334b, pow/vectors/igneumhash (Apache-2.0, Igneum Labs LLC).
"""

from gpubench.packs.igneumhash.reference import Params

V1 = Params(version=1, dataset_mib=1024, cache_mib=32)
V15 = Params(version=15, dataset_mib=4096, cache_mib=64)

HEADER = bytes.fromhex("6468beee66bb5264f1191b196797b748220bf33cf2072630a7f1c030c520c307")
NONCES = (0, 1, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1)

# By parameters and period, then by nonce.
HASHES = {
    (V1, 0): {
        0: "ba27d1f6c6b7f4916b2df4d87c858795d9f5233604bb2e8896769aad18f08cc2",
        1: "2a051c6086a604ddf387a20d06a55a0e2425fa1b6639a582820c24b6b6f63d90",
        2**32 - 1: "79530ba1df5ecbe898b665c621e7da6e04509a3331f660c0b68e3a4ff313e8ac",
        2**32: "c6b5e40957aff375664dafcbf8adebf1da11ba2877299441016c1eea21ae37a7",
        2**63 - 1: "d3488659fe0a9f8b9e94de821da15353ce6f210638eb4241d287eff14a34aac0",
        2**63: "94c21c416bb446ff35e883edd8f1cdc3b267cf4f344621eb104d27111c36100f",
        2**64 - 2: "24e8b4b9d32cfda45122db8733fbc88e66dd877e73100bbea58e6c5102417698",
        2**64 - 1: "541a4231ab32b0e337704348706ea77f02b80a563304af62948b970de646ea0a",
    },
    (V15, 0): {
        0: "dcc622b36f41a8b9f2850df4aa0bb3f475067cbabac02334a441f04cbeced75b",
        1: "a086d4114416dab688fefa8fe11aed9b0a1a7d319670a5b35ff15645b8d2e0b1",
        2**32 - 1: "992320773c6bab5b3e00cb09789657f18246fcc81cc534f812e9101f43e2926d",
        2**32: "e76d1d02729f31293486de01c8bfba5f8544b0f48aaf5e575a7f44f2b3b817ad",
        2**63 - 1: "995291572b6a46cc6d281d46b5b2d7fd05773c7082f510c1557181b7e555eba1",
        2**63: "9bd1a3c1f4bca1df354aeee67616ba04806e9fa3863e096a3f5d2a33e7c9dc5e",
        2**64 - 2: "2aaa166136cda4fd5ff0ec0a36bbf5400b49aca637b7f6b1b77af541fb708116",
        2**64 - 1: "2569e5e8caf85dc346a1af595d989d2dbea230ff7fc868a87f6805cb90f3cef8",
    },
    (V15, 13): {4312426439069536300: "7b668f15e46f38ceb09b6797778c0feca44ab0f1c96a9ae41523a52348464ddb"},
}

# None is published for version 15.
CACHE_DIGESTS = {V1: "31435655c450b6539d3729eb561f9f593a6b90ca28e50d2d7fbf8cc9f24eeb11"}
DATASET_DIGESTS = {V1: "35d680cb2dd86d092268af1459685d63e34276da202799c17d4b9969d0acb09a"}
