"""Single layers and functions, each run forward and backward on a given device."""

import itertools
import random

import torch
from torch import nn
from torch.nn import functional as F

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Inputs:
    """Makes a case's tensors. Activations come in the precision that a layer before would give them."""

    def __init__(self, device, precision):
        self.device, self.dtype = device, PRECISIONS[precision] or torch.float32

    def x(self, *shape):
        return torch.rand(shape, device=self.device, dtype=self.dtype, requires_grad=True)

    def weight(self, *shape):
        return torch.rand(shape, device=self.device, requires_grad=True)

    def data(self, *shape):
        return torch.rand(shape, device=self.device)

    def ids(self, high, *shape):
        return (torch.arange(torch.Size(shape).numel(), device=self.device) * 7919 % high).view(shape)

    def layer(self, layer, *args):
        return layer.to(self.device), *args


def channels_last(tensor):
    return tensor.detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def graph(new, nodes=3000, edges=100_000):
    rows = new.ids(nodes, edges)
    return torch.stack([rows, torch.arange(edges, device=new.device) // 37 % nodes]), new.weight(edges)


def adjacency(edges, weights, nodes=3000):
    return torch.sparse_coo_tensor(edges, weights, (nodes, nodes), check_invariants=False)


def ctc(scores, targets):
    steps, rows, _ = scores.shape
    return F.ctc_loss(scores.log_softmax(-1), targets, [steps] * rows, [targets.shape[1]] * rows)


def attention(new, heads=8, width=64, mask=None, **options):
    query, key, value = (new.x(4, 512, count, width).transpose(1, 2) for count in (8, heads, heads))
    return lambda *args: F.scaled_dot_product_attention(*args, **options), query, key, value, mask


M, IMAGE = (2048, 1024), (16, 64, 56, 56)
# Each gives a function, then its arguments.
CASES = {
    "linear": lambda n: n.layer(nn.Linear(1024, 2048), n.x(8, 256, 1024)),
    "linear_strided": lambda n: n.layer(nn.Linear(1024, 2048), n.x(256, 8, 1024).transpose(0, 1)),
    "matmul_broadcast": lambda n: (torch.matmul, n.x(8, 4, 256, 64), n.weight(4, 64, 512)),
    "matmul_sliced": lambda n: (lambda a, b: a[:, ::2] @ b, n.x(2048, 2048), n.weight(1024, 512)),
    "einsum": lambda n: (
        lambda a, b: torch.einsum("bhqd,bkhd->bhqk", a, b),
        n.x(4, 8, 256, 64),
        n.x(4, 256, 8, 64),
    ),
    "bilinear": lambda n: n.layer(nn.Bilinear(64, 64, 32), n.x(4096, 64), n.x(4096, 64)),
    "layer_norm": lambda n: n.layer(nn.LayerNorm(1024), n.x(*M)),
    "layer_norm_strided": lambda n: n.layer(nn.LayerNorm(64), n.x(*IMAGE).permute(0, 2, 3, 1)),
    "rms_norm": lambda n: n.layer(nn.RMSNorm(1024), n.x(*M)),
    "group_norm": lambda n: n.layer(nn.GroupNorm(8, 64), n.x(*IMAGE)),
    "group_norm_channels_last": lambda n: n.layer(nn.GroupNorm(8, 64), channels_last(n.x(*IMAGE))),
    "batch_norm": lambda n: n.layer(nn.BatchNorm2d(64), n.x(*IMAGE)),
    "batch_norm_channels_last": lambda n: n.layer(nn.BatchNorm2d(64), channels_last(n.x(*IMAGE))),
    "batch_norm_frozen": lambda n: n.layer(nn.BatchNorm2d(64).eval(), n.x(*IMAGE)),
    "batch_norm_strided": lambda n: n.layer(nn.BatchNorm1d(256), n.x(32, 400, 256).transpose(1, 2)),
    "instance_norm": lambda n: n.layer(nn.InstanceNorm2d(64, affine=True), n.x(*IMAGE)),
    "weight_norm": lambda n: n.layer(nn.utils.parametrizations.weight_norm(nn.Linear(1024, 1024)), n.x(*M)),
    "normalize": lambda n: (F.normalize, n.x(*M)),
    "dropout": lambda n: (F.dropout, n.x(*M)),
    "dropout_in_place": lambda n: (lambda x: F.dropout(x * 2, inplace=True), n.x(*M)),
    "dropout2d": lambda n: (F.dropout2d, n.x(*IMAGE)),
    "softmax": lambda n: (lambda x: x.softmax(-1), n.x(*M)),
    "softmax_strided": lambda n: (lambda x: x.t().softmax(-1).t(), n.x(*M)),
    "log_sigmoid": lambda n: (F.logsigmoid, n.x(*M)),
    "logsumexp": lambda n: (lambda x: x.logsumexp(-1), n.x(*M)),
    "activations": lambda n: (lambda x: F.glu(F.softplus(F.mish(F.hardswish(F.gelu(x))))), n.x(*M)),
    "prelu": lambda n: n.layer(nn.PReLU(64), n.x(*IMAGE)),
    "powers": lambda n: (lambda x: x.exp() + x**2 + x.rsqrt() + 1 / x, n.x(*M)),
    "mixed_dtypes": lambda n: (
        lambda x, y, m: torch.where(m > 3, x * y, x) * m,
        n.x(*M),
        n.weight(*M),
        n.ids(9, *M),
    ),
    "addcmul": lambda n: (torch.addcmul, n.x(*M), n.weight(*M), n.x(*M)),
    "cat_mixed": lambda n: (lambda a, b: torch.cat([a, b.t()]), n.x(*M), n.weight(1024, 512)),
    "sums": lambda n: (lambda x: x.sum(0) + x.mean(0) + x.var(0) + x.amax(0) + x.norm(dim=0), n.x(*M)),
    "sum_of_mask": lambda n: (lambda x: x.mean() / (x > 0.5).sum(), n.x(*M)),
    "cumsum": lambda n: (lambda x: x.cumsum(1), n.x(*M)),
    "cumprod": lambda n: (lambda x: (x + 0.5).cumprod(1), n.x(32768, 32)),
    "prod": lambda n: (lambda x: (x + 0.5).prod(1), n.x(32768, 32)),
    "max": lambda n: (lambda x: x.max(1).values, n.x(*M)),
    "topk": lambda n: (lambda x: x.topk(64).values, n.x(*M)),
    "topk_long": lambda n: (lambda x: x.topk(8000).values, n.x(64, 50_000)),
    "median": lambda n: (lambda x: x.median(1).values, n.x(*M)),
    "masked_select": lambda n: (lambda x, i: x.masked_select(i > 2), n.x(512, 1024), n.ids(10, 512, 1024)),
    "assign_by_mask": lambda n: (lambda x, i: (x * 2).index_put_((i > 2,), x[0]), n.x(*M), n.ids(10, 2048)),
    "index_add": lambda n: (lambda x, i: x.new_zeros(M).index_add(0, i, x), n.x(*M), n.ids(2048, 2048)),
    "sort": lambda n: (lambda x: x.sort().values, n.x(*M)),
    "sort_long": lambda n: (lambda x: x.sort().values, n.x(16, 100_000)),
    "sort_flat": lambda n: (lambda x: x.sort().values, n.x(1_000_000)),
    "gather": lambda n: (lambda x, i: x.gather(1, i), n.x(*M), n.ids(1024, 2048, 128)),
    "index": lambda n: (lambda x, i: x[i], n.x(20_000, 128), n.ids(20_000, 100_000)),
    "index_pairs": lambda n: (lambda x, i: x[i, i], n.x(*M), n.ids(1024, 300_000)),
    "index_inner": lambda n: (lambda x, i: x[:, i], n.x(*M), n.ids(1024, 512)),
    "index_mask": lambda n: (lambda x, i: x[i > 2], n.x(20_000, 128), n.ids(10, 20_000)),
    "index_select": lambda n: (lambda x, i: x.index_select(0, i), n.x(20_000, 128), n.ids(20_000, 50_000)),
    "scatter_reduce": lambda n: (
        lambda x, i: x.new_zeros(M).scatter_reduce(0, i, x, "amax"),
        n.x(*M),
        n.ids(2048, *M),
    ),
    "roll_flip": lambda n: (lambda x: x.roll((3, 3), (2, 3)).flip(1), n.x(*IMAGE)),
    "repeat": lambda n: (lambda x: x.repeat(2, 2).repeat_interleave(2, 0), n.x(512, 1024)),
    "one_hot": lambda n: (lambda x, i: x * F.one_hot(i, 1024), n.x(*M), n.ids(1024, 2048)),
    "embedding": lambda n: n.layer(nn.Embedding(30_000, 256), n.ids(30_000, 32, 512)),
    "embedding_few": lambda n: n.layer(nn.Embedding(30_000, 256), n.ids(30_000, 4, 512)),
    "embedding_small_table": lambda n: n.layer(nn.Embedding(16, 256), n.ids(16, 64, 512)),
    "embedding_sparse": lambda n: n.layer(nn.Embedding(100_000, 256, sparse=True), n.ids(100_000, 32, 512)),
    "embedding_bag": lambda n: n.layer(nn.EmbeddingBag(50_000, 128), n.ids(50_000, 4096, 32)),
    "cross_entropy": lambda n: (F.cross_entropy, n.x(*M), n.ids(1024, 2048)),
    "cross_entropy_smoothed": lambda n: (
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        n.x(*M),
        n.ids(1024, 2048),
    ),
    "cross_entropy_transposed": lambda n: (
        lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
        n.x(8, 256, 1024),
        n.ids(1024, 8, 256),
    ),
    "cross_entropy_pixels": lambda n: (F.cross_entropy, n.x(*IMAGE), n.ids(64, 16, 56, 56)),
    "mse": lambda n: (F.mse_loss, n.x(*M), n.data(*M)),
    "l1": lambda n: (F.l1_loss, n.x(*M), n.data(*M)),
    "smooth_l1": lambda n: (F.smooth_l1_loss, n.x(*M), n.data(*M)),
    "huber": lambda n: (F.huber_loss, n.x(*M), n.data(*M)),
    "bce": lambda n: (F.binary_cross_entropy, n.x(*M), n.data(*M)),
    "bce_logits": lambda n: (F.binary_cross_entropy_with_logits, n.x(*M), n.data(*M)),
    "kl_div": lambda n: (lambda x, y: F.kl_div(x, y, reduction="batchmean"), n.x(*M), n.data(*M)),
    "cosine": lambda n: (F.cosine_similarity, n.x(*M), n.x(*M)),
    "cdist": lambda n: (torch.cdist, n.x(2048, 64), n.x(1024, 64)),
    "ctc": lambda n: (ctc, n.x(400, 16, 500), n.ids(499, 16, 60) + 1),
    "max_pool": lambda n: (lambda x: F.max_pool2d(x, 3, 2), n.x(*IMAGE)),
    "max_pool1d": lambda n: (lambda x: F.max_pool1d(x, 2), n.x(32, 256, 400)),
    "average_pools": lambda n: (lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 7), n.x(*IMAGE)),
    "upsample_nearest": lambda n: (lambda x: F.interpolate(x, scale_factor=2), n.x(*IMAGE)),
    "upsample_bilinear": lambda n: (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), n.x(*IMAGE)),
    "reflection_pad": lambda n: (lambda x: F.pad(x, (2, 2, 2, 2), "reflect"), n.x(*IMAGE)),
    "pixel_shuffle": lambda n: (lambda x: F.pixel_shuffle(x, 2), n.x(*IMAGE)),
    "unfold": lambda n: (lambda x: F.unfold(x, 3), n.x(4, 64, 56, 56)),
    "grid_sample": lambda n: (
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        n.x(*IMAGE),
        n.weight(16, 56, 56, 2),
    ),
    "fft": lambda n: (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2), n.weight(*M)),
    "conv1d": lambda n: n.layer(nn.Conv1d(256, 256, 5), n.x(32, 256, 400)),
    "conv1d_strided": lambda n: n.layer(nn.Conv1d(256, 256, 5), n.x(32, 400, 256).transpose(1, 2)),
    "conv2d": lambda n: n.layer(nn.Conv2d(64, 128, 3, padding=1), n.x(*IMAGE)),
    "conv2d_channels_last": lambda n: n.layer(nn.Conv2d(64, 128, 3, padding=1), channels_last(n.x(*IMAGE))),
    "conv2d_depthwise": lambda n: n.layer(nn.Conv2d(64, 64, 3, padding=1, groups=64), n.x(*IMAGE)),
    "conv_transpose": lambda n: n.layer(nn.ConvTranspose2d(64, 64, 4, 2, 1), n.x(*IMAGE)),
    "lstm": lambda n: n.layer(nn.LSTM(256, 512, 2), n.x(100, 32, 256)),
    "lstm_bidirectional": lambda n: n.layer(nn.LSTM(256, 256, 3, True, True, 0.2, True), n.x(32, 100, 256)),
    "gru": lambda n: n.layer(nn.GRU(256, 512, 2), n.x(100, 32, 256)),
    "rnn": lambda n: n.layer(nn.RNN(256, 512, 2), n.x(100, 32, 256)),
    "lstm_cell": lambda n: n.layer(nn.LSTMCell(256, 512), n.x(2048, 256)),
    "gru_cell": lambda n: n.layer(nn.GRUCell(256, 512), n.x(2048, 256)),
    "attention": lambda n: attention(n),
    "attention_causal_dropout": lambda n: attention(n, is_causal=True, dropout_p=0.1),
    "attention_grouped": lambda n: attention(n, heads=2, enable_gqa=True),
    "attention_masked": lambda n: attention(n, mask=n.ids(5, 4, 1, 512, 512) > 0),
    "attention_learned_bias": lambda n: attention(n, mask=n.x(1, 8, 512, 512)),
    "attention_odd_width": lambda n: attention(n, width=36),
    "multi_head": lambda n: n.layer(nn.MultiheadAttention(256, 8), *[n.x(256, 16, 256)] * 3),
    "encoder_layer": lambda n: n.layer(nn.TransformerEncoderLayer(256, 8, 1024), n.x(256, 16, 256)),
    "sparse_coo": lambda n: (lambda e, w, x: torch.sparse.mm(adjacency(e, w), x), *graph(n), n.x(3000, 256)),
    "sparse_csr": lambda n: (
        lambda e, w, x: torch.sparse.mm(adjacency(e, w).coalesce().to_sparse_csr(), x),
        *graph(n),
        n.x(3000, 256),
    ),
    "sparse_fixed": lambda n: (lambda e, w, x: adjacency(e, w.detach()) @ x, *graph(n), n.x(3000, 256)),
    "sparse_softmax": lambda n: (lambda e, w: torch.sparse.softmax(adjacency(e, w), 1).to_dense(), *graph(n)),
}


def run_case(case, device, precision, mark):
    """Calls `mark` once the inputs exist, after forward and after backward. Returns the output's dtype."""
    function, *args = case(Inputs(device, precision))
    mark()
    with torch.autocast(device, PRECISIONS[precision], enabled=precision != "fp32"):
        output = function(*args)
    output = output[0] if isinstance(output, tuple) else output
    mark()
    output.backward(torch.ones_like(output))
    mark()
    return str(output.dtype)


def random_convolution(seed):
    pick = random.Random(seed).choice
    dims = pick([1, 2, 2, 2, 2, 2, 3])
    inputs, outputs = (pick([1, 3, 16, 24, 32, 64, 64, 96, 128, 128, 256, 512, 1024]) for _ in range(2))
    kernel, stride, groups = pick([1, 1, 3, 3, 3, 4, 5, 7][: 6 if dims == 3 else 8]), pick([1, 1, 2]), 1
    if (kind := pick(["plain"] * 6 + ["depthwise", "grouped", "transposed"])) == "depthwise":
        outputs = groups = inputs
    elif kind == "grouped" and inputs % 8 == outputs % 8 == 0:
        groups = pick([2, 8])
    side = pick({1: [200, 1500, 16_000], 2: [7, 14, 28, 56, 112, 224, 512], 3: [8, 16, 32, 64]}[dims])
    while side**dims * max(inputs, outputs) > 2**24:
        side //= 2
    rows = min(pick([1, 2, 4, 8, 16, 32, 64, 128]), 2**25 // (side**dims * max(inputs, outputs)))
    layer = getattr(nn, f"Conv{'Transpose' * (kind == 'transposed')}{dims}d")
    layout = channels_last if dims == 2 and pick([0, 0, 0, 1]) else lambda x: x
    return lambda n: n.layer(
        layer(inputs, outputs, kernel, stride, kernel // 2, groups=groups, device=n.device),
        layout(n.x(rows, inputs, *[side] * dims)),
    )


def random_recurrence(seed):
    pick = random.Random(seed).choice
    layer, inputs, width = (
        pick([nn.LSTM, nn.LSTM, nn.GRU, nn.GRU, nn.RNN]),
        pick([40, 256, 1024]),
        pick([64, 200, 512, 1024]),
    )
    options = {
        "num_layers": pick([1, 2, 3, 4]),
        "bidirectional": pick([False, True]),
        "batch_first": pick([False, True]),
    }
    options["dropout"] = pick([0.0, 0.2]) * (options["num_layers"] > 1)
    if layer is nn.LSTM and pick([0, 0, 0, 1]):
        options["proj_size"] = width // 2
    shape = (pick([8, 32, 100]), pick([16, 64, 128]), inputs)
    return lambda n: n.layer(layer(inputs, width, device=n.device, **options), n.x(*shape))


def random_attention(seed):
    pick = random.Random(seed).choice
    rows, heads, width = pick([1, 4, 8]), pick([4, 12]), pick([32, 64, 80, 128, 256])
    queries = pick([77, 256, 1000, 2048])
    keys, shared = pick([queries, queries, 300]), pick([1, 1, 4])
    backend = getattr(
        nn.attention.SDPBackend, pick(["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
    )
    options = {
        "dropout_p": pick([0.0, 0.1]),
        "enable_gqa": shared > 1,
        "is_causal": pick([False, keys == queries]),
    }
    shapes = [(queries, heads), (keys, heads // shared), (keys, heads // shared)]

    def attend(*args):
        with nn.attention.sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*args, **options)

    return lambda n: (attend, *(n.x(rows, *shape, width).transpose(1, 2) for shape in shapes))


def attention_grid(device):
    """Arguments for attention, over all that the choice of kernel depends on."""
    for dtype, widths, lengths, heads, mask, causal, dropout, layout in itertools.product(
        (torch.float32, torch.bfloat16, torch.float16, torch.float64),
        (
            (4, 4),
            (20, 20),
            (30, 30),
            (64, 64),
            (64, 32),
            (128, 128),
            (192, 128),
            (160, 160),
            (256, 256),
            (320, 320),
        ),
        ((64, 64), (50, 77), (1, 64), (64, 1)),
        (4, 2, 1),
        ("none", "bool", "flat", "three", "learned", "strided"),
        (False, True),
        (0.0, 0.1),
        ("plain", "three", "strided"),
    ):
        if (causal and mask != "none") or (layout != "plain" and (dropout or heads != 4 or mask != "none")):
            continue
        shapes = ((4, lengths[0], widths[0]), (heads, lengths[1], widths[0]), (heads, lengths[1], widths[1]))
        tensors = [torch.empty(2, *shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
        if layout != "plain":
            tensors = [t[0] if layout == "three" else t.mT.contiguous().mT for t in tensors]
        leading = {"flat": (), "three": (4,)}.get(mask, (2, 1))
        bias = torch.empty(*leading, *lengths, dtype=torch.bool if mask == "bool" else dtype, device=device)
        bias = bias.mT.contiguous().mT if mask == "strided" else bias.requires_grad_(mask == "learned")
        yield *tensors, None if mask == "none" else bias, dropout, causal, heads == 2
