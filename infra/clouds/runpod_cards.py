"""RunPod's id for each card, and its Community and Secure list prices where they are known."""

import datetime

from gpubench.infra.config.cards import CloudCard

SEPTEMBER = datetime.date(2026, 9, 16)
NOVEMBER = datetime.date(2026, 11, 25)

CARDS = {
    "rtx3070": CloudCard("NVIDIA GeForce RTX 3070"),
    "rtx3080": CloudCard("NVIDIA GeForce RTX 3080"),
    "rtx3080ti": CloudCard("NVIDIA GeForce RTX 3080 Ti"),
    "rtx3090": CloudCard("NVIDIA GeForce RTX 3090", 0.22, 0.5, NOVEMBER),
    "rtx3090ti": CloudCard("NVIDIA GeForce RTX 3090 Ti"),
    "rtx4070ti": CloudCard("NVIDIA GeForce RTX 4070 Ti", 0.19, None, SEPTEMBER),
    "rtx4080": CloudCard("NVIDIA GeForce RTX 4080"),
    "rtx4080super": CloudCard("NVIDIA GeForce RTX 4080 SUPER"),
    "rtx4090": CloudCard("NVIDIA GeForce RTX 4090", 0.34, 0.89, NOVEMBER),
    "rtx5080": CloudCard("NVIDIA GeForce RTX 5080", 0.39, None, SEPTEMBER),
    "rtx5090": CloudCard("NVIDIA GeForce RTX 5090", 0.69, 1.39, NOVEMBER),
    "a2000": CloudCard("NVIDIA RTX A2000"),
    "a4000": CloudCard("NVIDIA RTX A4000"),
    "a4500": CloudCard("NVIDIA RTX A4500", 0.19, None, SEPTEMBER),
    "a5000": CloudCard("NVIDIA RTX A5000", None, 0.27, NOVEMBER),
    "a6000": CloudCard("NVIDIA RTX A6000", None, 0.69, NOVEMBER),
    "rtx2000ada": CloudCard("NVIDIA RTX 2000 Ada Generation", None, 0.24, SEPTEMBER),
    "rtx4000ada": CloudCard("NVIDIA RTX 4000 Ada Generation", 0.2, 0.28, SEPTEMBER),
    "rtx4000sffada": CloudCard("NVIDIA RTX 4000 SFF Ada Generation", 0.18, None, SEPTEMBER),
    "rtx5000ada": CloudCard("NVIDIA RTX 5000 Ada Generation", 0.49, None, SEPTEMBER),
    "rtx6000ada": CloudCard("NVIDIA RTX 6000 Ada Generation", 0.74, 1.09, NOVEMBER),
    "rtxpro4000": CloudCard("NVIDIA RTX PRO 4000 Blackwell", None, 0.57, SEPTEMBER),
    "rtxpro4500": CloudCard("NVIDIA RTX PRO 4500 Blackwell", None, 0.72, SEPTEMBER),
    "rtxpro5000": CloudCard("NVIDIA RTX PRO 5000 Blackwell", 0.82, None, SEPTEMBER),
    "rtxpro6000": CloudCard("NVIDIA RTX PRO 6000 Blackwell Server Edition", None, 2.69, NOVEMBER),
    "rtxpro6000ws": CloudCard("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 1.69, None, SEPTEMBER),
    "rtxpro6000maxq": CloudCard("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 1.64, None, SEPTEMBER),
    "a30": CloudCard("NVIDIA A30"),
    "a40": CloudCard("NVIDIA A40", None, 0.59, NOVEMBER),
    "l4": CloudCard("NVIDIA L4", None, 0.49, SEPTEMBER),
    "l40": CloudCard("NVIDIA L40", 0.69, None, SEPTEMBER),
    "l40s": CloudCard("NVIDIA L40S", 0.79, 1.09, NOVEMBER),
    "a100": CloudCard("NVIDIA A100-SXM4-80GB", 1.39, 2.19, NOVEMBER),
    "a100sxm40": CloudCard("NVIDIA A100-SXM4-40GB", 1.0, None, SEPTEMBER),
    "a100pcie": CloudCard("NVIDIA A100 80GB PCIe", 1.19, 2.09, NOVEMBER),
    "h100": CloudCard("NVIDIA H100 80GB HBM3", 2.69, 4.39, NOVEMBER),
    "h100pcie": CloudCard("NVIDIA H100 PCIe", 1.99, 2.89, NOVEMBER),
    "h100nvl": CloudCard("NVIDIA H100 NVL", None, 3.19, NOVEMBER),
    "h200": CloudCard("NVIDIA H200", 3.59, 5.29, NOVEMBER),
    "h200nvl": CloudCard("NVIDIA H200 NVL"),
    "b200": CloudCard("NVIDIA B200", None, 7.99, NOVEMBER),
    "b300": CloudCard("NVIDIA B300 SXM6 AC", None, 8.99, NOVEMBER),
    "mi300x": CloudCard("AMD Instinct MI300X OAM", None, 2.39, SEPTEMBER),
}
