"""Generated forwards use sizes and numbers in every way that Python can, and give the bits of an untouched twin. The
first calls stay below the thresholds in the code, and later ones cross them.

The default run is quick and always the same. The long form:

    RESPOOL_EXAMPLES=100000 pytest tests/frontend/script/test_generated_sizes.py -n 16

`compare(seed)` runs one sequence again.
"""

import functools
import math
import numbers
import operator
import os
import random
import re
import textwrap
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import respool
from tests.support.twins import assert_same, summary

SHARDS = 16
QUICK_EXAMPLES = 384
# Of the sequences, those that replay a call whose sizes and numbers no earlier call had.
LEAST_SHARE = 0.35
WIDTH = 4

# In a template, `$name` stands for a choice from the table of that name. Cells are set apart by two spaces.
TABLES = {
    "threshold": "6  7  8  9",
    "small": "2  3  4",
    "relation": "<  <=  >  >=  ==  !=",
    "tensor": "x  y  y",
    "int_source": """
        x.shape[0]  x.shape[1]  x.shape[-2]  x.size(0)  x.size(dim=1)  x.size()[1]  len(x)  x.numel()  x.stride(0)
        x.stride()[1]  x.storage_offset()  x.nbytes  x.shape.numel()  x.ndim  torch.numel(x)  y.shape[0]  y.size(1)
        len(y)  x[1:].shape[0]  x[:,::2].size(1)  x.flatten(1).shape[1]  torch.cat([x,x]).shape[0]  x.mT.stride(1)
        k  k  k  pair[0]  items[1]  options['count']  self.limit  self.limit  self.config['depth']  self.steps
        count.item()  int(count)  count[None].tolist()[0]  len(x.split(2))  len(x.unbind(1))  len(x.chunk(3,1))
        (x>0).nonzero().shape[0]  x[x>0].numel()  x.shape[:2].numel()  x.shape[::-1][1]  math.prod(x.shape)
    """,
    "float_source": """
        s  s  s  pair[1]  items[0]  options['gain']  self.gain  self.scale  count.float().item()  float(count)
    """,
    "int": """
        ($i + $i)  ($i - $small)  ($threshold - $i)  ($i * $i)  ($i // $small)  ($i % $small)  (24 // $i)  (-$i)
        (+$i)  (~$i)  ($i ** 2)  (2 ** ($i % 5))  ($i << 2)  ($i >> 1)  (1 << $i % 5)  ($i & $i)  ($i | 4)  ($i ^ $i)
        (-(-$i // $small))  (($i << 60) >> 59)  ($i * 10 ** 18 % 7)  pow($i, 2, 5)  abs($i - $threshold)
        min($i, $threshold)  max($i, $threshold)  max([$i, $i, 1])  min($i, $i, key=abs)  divmod($i, $small)[0]
        divmod(20, $i)[1]  sum([$i, $i])  sum($tensor.shape)  max($tensor.shape)  round($f)  round($i, -1)  int($f)
        int($i)  int($c)  ($i + $c)  ($i if $c else $i)  ($i or 3)  ($i and $i)  ($i % $threshold or $i)
        math.floor($f)  math.ceil($i / $small)  math.trunc($f)  math.gcd($i, 12)  math.isqrt(abs($i))
        math.comb($i % 9, 2)  math.prod([$i, 2])  operator.index($i)  operator.add($i, 1)  ($i).bit_length()
        ($i).real  ($i).__add__(1)  int.__mul__($i, 2)  ($f).as_integer_ratio()[1].bit_length()
        [3, 1, 4, 1, 5, 9, 2, 6][$i]  (2, 7, 1)[$i % 3]  ($i, $i)[$c]  {2: 5, 7: 1}.get($i, 3)  {$i: 4}.get(3, 2)
        {True: 2, False: 3}[$c]  len([0, 1, 2, 3, 4, 5, 6][:$i])  len([0] * ($i % 9))  len(range($i % 9))
        len({$i, $i, 3})  [$i, 7, 3].index(3)  ($i, $i).count(7)  (hash($i) % 5)  (hash($tensor.shape) % 5)
        (hash(($i, $f)) % 5)  len(str($i))  len(repr($f))  int(f'{$i}')  len(f'{$f:.3g}')  int('%d' % $i)
        len('{}'.format($tensor.shape))  len(bin($i))  ord(chr(65 + $i % 9))  len('ab' * ($i % 9))
        sorted([$i, 6, $i])[1]  sorted($tensor.shape)[-1]  sum(range($i % 9))  sum(d * 2 for d in $tensor.shape)
        [*map(abs, ($i, $i))][1]  functools.reduce(operator.mul, $tensor.shape)  (lambda a, b=$i: a + b)($i)  cached($i)
        type($i)(2.5)  int(np.prod($tensor.shape))  int(np.int64(2) * $i)  int($i + np.int32(1))
        int(np.maximum($i, $threshold))  int(np.array([$i, 2]).sum())  int(np.arange(9)[$i % 9])  np.zeros($i % 9).size
        int(np.clip($i, 2, 6))  (np.arange(3) * $i).tolist()[2]  Fraction($i, 6).denominator
        torch.Size([$i, 2]).numel()
        ($tensor.shape + ($i,))[-1]  ((1,) + $tensor.shape)[1]  ($tensor.shape * 2)[3]  $tensor.shape[$i % 2]
        $tensor.size($i % 2)  $tensor.shape.index(4)  torch.broadcast_shapes($tensor.shape, (1,))[0]
    """,
    "float": """
        ($f + $f)  ($f - $i)  ($i * $f)  ($i / $small)  (1 / $i)  ($f / $f)  ($f // 0.75)  ($f % 1.5)  (-$f)  ($f ** 2)
        ($i ** -0.5)  (abs($i) ** 0.5)  (0.5 ** ($i % 9))  (1 / ($i - $threshold))  ($f * 0)  abs($f)  float($i)
        min($f, $threshold)  max($i, $f)  round($f, 1)  divmod($f, 2)[1]  sum([$f, 0.1, $f])  ($f if $c else $i)
        ($f or 0.5)  math.sqrt($i)  math.log($i)  math.log2(abs($i) + 1)  math.exp(-abs($f))  math.sin($f)
        math.pow($f, 2)  math.hypot($i, $f)  math.copysign(1, $f)  math.fsum([$f, $i])  math.fmod($f, 2)
        math.frexp($f)[0]  math.ldexp(0.5, $i % 9)  float(f'{$f:.1f}')  float('%.2f' % $f)  float(str($f))
        complex($f, $i).imag  ($f * 1j).imag  float(Fraction($i, 3) + $i)  float($i * Fraction(1, 3))
        float(Fraction($f))  np.sqrt(abs($i))  np.float64($f)  float(np.float32(0.1) * $f)  float($f * np.float32(0.1))
        ($f + np.float64(1))  np.mean([$i, $f])  np.tanh($f)  float(($f * np.ones(2, np.float32))[0])
        np.linspace(0, $f, 3)[1]  np.asarray($f).item()  cached($f)
    """,
    "condition": """
        ($i $relation $threshold)  ($i $relation $threshold)  ($i $relation $threshold)  ($threshold $relation $i)
        ($f $relation $threshold)  ($i $relation $i)  ($i $relation $f)  (1 < $i < $threshold)  (0 < $f <= $i < 9)
        ($i == 1)  ($i > 0)  ($i % $small == 0)  bool($i)  bool($f)  (not $i)  (not $c)  ($c and $c)  ($c or $c)
        ($c & $c)  ($c is True)  ($i is None)  ($i in (0, 1, 7))  ($i not in [6, 8])  ($i in {1, 7, 8})
        ($i in {7: 0})  ($i in range($threshold))  ($threshold in $tensor.shape)  (str($i) == '7')
        any(d > $threshold for d in $tensor.shape)  all($tensor.shape)  ($tensor.shape == (7, 3, 4))
        (x.shape == y.shape)  ($tensor.shape[:2] $relation ($threshold, 3))  ([$i, 1] $relation [$threshold, 1])
        $tensor.is_contiguous()  $tensor.transpose(0, 1).is_contiguous()  (x.reshape(-1)._base is None)
        (x.contiguous() is x)  (x.squeeze().dim() == 3)  x.is_same_size(y)  isinstance($i, int)  isinstance($f, float)
        isinstance($f, int | bool)  isinstance($i, numbers.Integral)  isinstance($f, numbers.Real)  (type($i) is int)
        (type($f) == float)  (type($i) in (int, float))  (type($i).__name__ == 'int')  ($i.__class__ is int)
        isinstance($tensor.shape, torch.Size)  (type($tensor.shape[1:]) is torch.Size)  hasattr($i, '__index__')
        torch.is_tensor($i)  np.isscalar($f)  (np.array($i).dtype == np.int64)  math.isfinite($f)
        math.isclose($f, 7, abs_tol=1)  float($f).is_integer()  bool(np.int64($threshold) $relation $i)
        bool(($i > np.arange(5, 9)).any())  ($i $relation Fraction(13, 2))  bool(count $relation $i)
    """,
    # Each has three dimensions, of which the last is WIDTH.
    "result": """
        y * $f  y * $i  $f - y  y + $i  y / $f  y * $c  y.add(y, alpha=$i)  y.clamp(max=$f)  y.abs() ** ($i % 4)
        y.masked_fill(y > 0, $f)  torch.where(y > 0, y, $f)  F.leaky_relu(y, $f)  y * torch.tensor($f)
        y + torch.tensor([$i, $i, 1, 2])  y + torch.full((4,), $f)  y + y.new_ones($i % 9).sum()  y[:$i]  y[:, $i:]
        y[-$i:]  y[:, ::$i % 3 + 1]  y[$i % 2][None]  y[:, [0, $i % 2]]  y[:, $i - 2, None]  y.narrow(1, 0, $i % 3)
        y.view(-1, 1, 4)  y.reshape(y.shape[1], y.shape[0], -1)  y.reshape(1, len(y) * y.size(1), 4)
        y.reshape(*y.shape[:-1], 2, 2).flatten(2)  y.reshape(y.shape[:-1] + (-1,))  y.reshape($i, -1, 4)
        y.transpose(0, 1)  y.contiguous()  y[:1].expand($i % 9, -1, -1)  y.repeat(1, $i % 3, 1)  y.roll($i, 1)
        F.pad(y, (0, 0, 0, -y.shape[1] % $small))  F.pad(y, (0, 0, $i % 4, 0), value=$f)  y.tril($i - 3)
        y + torch.arange(y.shape[1])[:, None]  y + torch.arange($i % 9).sum()  y + torch.linspace(0, $f, 4)
        y + self.table[:y.shape[1]]  y + self.table[$i % 8]  torch.cat([y, y[:$i]])  y.split($i % 3 + 1, 1)[-1]
        y.chunk($i % 3 + 1)[0]  y.sum($i % 2, keepdim=True) / $i  y.topk(min(y.size(1), $small), 1).values
        y.to(torch.float64 if $c else torch.bfloat16).mul(3).float()  y + torch.rand(y.shape)
        y + torch.randn($i % 9).sum()  y + torch.randint($i % 9 + 1, (4,))  F.dropout(y, 1 / ($i % 4 + 2))
        y + torch.zeros_like(y)  y + torch.from_numpy(np.full(4, $f, np.float32))  (y if $c else -y)
        self.linear(y)  self.norm(y).relu() * $f  F.silu(y * $f) + y  F.gelu(self.norm(y + $i))
        y * (y.pow(2).mean(-1, keepdim=True) + abs($f)).rsqrt()  (y * $f + $i).tanh().neg()
        (y @ y.mT / math.sqrt($i)).softmax(-1) @ y  F.scaled_dot_product_attention(y, y, y, is_causal=$c)
    """,
    "returned": """
        $i  $f  $c  y.shape  x.shape[1:]  x.stride()  [$i, ($f,)]  {'size': $i, 'gain': $f}  {$i: y}  f'{$i} of {$f}'
        slice($i)  range($i)  np.int64($i)  y.long() * $f  count * $i  torch.tensor($f)  y.squeeze()  x[:$i]
        pair  items
    """,
}
CHOICES = {name: re.split(r"\s{2,}", table.strip()) for name, table in TABLES.items()}
CHOICES["statement"] = [
    *["y = $result"] * 16,
    "if $c:\n    y = $result",
    "if $c:\n    y = $result\nelif $c:\n    y = $result\nelse:\n    y = y + 1",
    "if $i > $threshold:\n    return y, $returned",
    "if $i > $threshold:\n    raise ValueError(f'{$i} is too much for {x.shape}')",
    "assert $i != $threshold, 'not %s' % $f",
    "try:\n    y = y / (1 / ($i - $threshold))\nexcept ZeroDivisionError:\n    y = -y",
    "try:\n    y = y.view($small, -1, 4)\nexcept RuntimeError:\n    y = y * 2",
    "for step in range($i % 4):\n    y = y * 0.5 + step",
    "for step in range(0, len(y), $threshold):\n    y = y + y[step]",
    "for part in x.split($threshold):\n    y = y + part.sum()",
    "for row in x:\n    y = y - row.sum()",
    "n = $i % 16\nwhile n > $threshold:\n    n //= 2\n    y = y + n",
    "match $i:\n    case 0 | 1:\n        y = -y\n    case 7:\n        y = y * 2\n    case int(n):\n        y = y + n",
    "match $f:\n    case float() as n if n > $threshold:\n        y = y * n\n    case int():\n        y = -y",
    "match y.shape:\n    case (1, *_):\n        y = -y\n    case (_, n, _):\n        y = y * n",
    "rows, columns, _ = y.shape\ny = y.reshape(columns, rows, 4)",
    "k += $i",
    "s *= $f",
    "x.mul_($f)",
    "x[:$i] = $f",
    "x[:, $i % 2] += 1",
    "count.add_($i % 3)",
    "items[1] = $i",
    "options['gain'] = $f",
    "self.table[$i % 8] += 1",
    "self.table[: y.shape[1]] = y.sum(0).tanh()",
    "self.steps += 1",
    "self.steps = (self.steps + $i) % 11",
    "self.scale *= s",
    "self.scale = $f",
    "self.config['depth'] += 1",
    "self.last = $returned",
    "if $c:\n    self.steps += 1",
    "self.seen.append($i)",
    "y = y + self.memo.setdefault($i, len(self.memo))",
]


class Writer:
    """Fills in templates. `$i`, `$f` and `$c` are an int, a float and a condition."""

    def __init__(self, rng):
        self.rng = rng

    def choose(self, name, depth):
        if name in ("i", "f"):
            kind = "int" if name == "i" else "float"
            name = kind if self.rng.random() < 0.6 / (1 + depth) ** 2 else kind + "_source"
        elif name == "c":
            name = "condition"
        depth += name in ("int", "float")
        return self.fill(self.rng.choice(CHOICES[name]), depth)

    def fill(self, template, depth=0):
        # Before Python 3.12, an f-string cannot hold its own kind of quote.
        if re.search(r"\bf'", template):
            choose = lambda name: self.rng.choice([s for s in CHOICES[name] if "'" not in s])  # noqa: E731
            template = re.sub(r"\{\$i", lambda _: "{" + choose("int_source"), template)
            template = re.sub(r"\{\$f", lambda _: "{" + choose("float_source"), template)
        return re.sub(r"\$(\w+)", lambda match: self.choose(match[1], depth), template)

    def forward(self):
        ending = self.rng.choice(["return y", "return y, $returned"])
        body = "\n".join(map(self.fill, ["y = x", *["$statement"] * self.rng.randint(1, 4), ending]))
        return "def forward(self, x, k, s, count, pair, items, options):\n" + textwrap.indent(body, "    ")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.register_buffer("table", torch.randn(8, WIDTH))
        self.limit, self.gain, self.config = 3, 1.5, {"depth": 2}
        self.steps, self.scale, self.last, self.seen, self.memo = 2, 1.0, None, [], {}

    def state(self):
        return self.table, self.limit, self.gain, self.config, self.steps, self.scale, self.last, self.seen, self.memo


def build(code):
    names = dict(torch=torch, F=nn.functional, np=np, math=math, numbers=numbers, operator=operator)
    names.update(functools=functools, Fraction=Fraction, cached=functools.lru_cache(lambda n: n * 2 + 1))
    exec(code, names)
    torch.default_generator.manual_seed(0)
    return type("Generated", (Base,), {"forward": names["forward"]})()


# What a call is made of: the values below the thresholds, and those that only later calls have.
SIZES = [2, 3, 4, 5], [0, 1, 1, 6, 7, 7, 8, 9, 10]
INTS = [2, 3, 4, 5], [-3, -1, 0, 1, 6, 7, 7, 8, 9, 12, 300]
FLOATS = [0.3, 1.25, 2.5, 4.1], [-2.5, -0.0, 0.0, 1.0, 1e-9, 6.5, 7.0, 9.75, 1e6]
KNOBS = dict(rows=SIZES, columns=SIZES, k=INTS, s=FLOATS, count=INTS, inner=INTS, inner_gain=FLOATS)
KNOBS.update(limit=INTS, gain=FLOATS, layout=(["dense"], ["transposed", "strided", "offset"]))
# How a forward reads the knobs that are no part of x.
READS = dict(k=r"\bk\b", s=r"\bs\b", count=r"\bcount\b", limit=r"self\.limit", gain=r"self\.gain")
READS.update(inner=r"pair|items|options", inner_gain=r"pair|items|options")
LAYOUTS = {
    "dense": lambda rows, columns: torch.randn(rows, columns, WIDTH),
    "transposed": lambda rows, columns: torch.randn(columns, rows, WIDTH).transpose(0, 1),
    "strided": lambda rows, columns: torch.randn(rows, 2 * columns, WIDTH)[:, ::2],
    "offset": lambda rows, columns: torch.randn(rows + 1, columns, WIDTH)[1:],
}


def make_calls(rng, source):
    """Some knobs vary from the start. The others hold still through warm-up, so a script may rely on them."""
    body = source.partition("\n")[2]
    read = ["rows", "columns", *(name for name, pattern in READS.items() if re.search(pattern, body))]
    varying = rng.sample(read, rng.randint(1, min(3, len(read))))
    orders = {name: rng.sample(early, len(early)) for name, (early, _) in KNOBS.items()}
    calls = [{name: order[i % 4 if name in varying else 0] for name, order in orders.items()} for i in range(4)]
    repeated = rng.randrange(7)
    for turn in range(7):
        call = dict(rng.choice(calls[:4]))
        for name in varying:
            call[name] = rng.choice(KNOBS[name][rng.random() < 0.5])
        if turn > 1 and rng.random() < 0.5:
            name = rng.choice([*read, "layout"])
            call[name] = rng.choice(KNOBS[name][1])
        calls += [call] * (rng.randint(3, 5) if turn == repeated else 1)
    return calls


def run(model, call, seed):
    """Everything that the call gives or may change."""
    torch.default_generator.manual_seed(seed)
    model.limit, model.gain = call["limit"], call["gain"]
    x, count = LAYOUTS[call["layout"]](call["rows"], call["columns"]), torch.tensor(call["count"])
    inner, gain = call["inner"], call["inner_gain"]
    items, options = [gain, inner], {"count": inner, "gain": gain}
    result = error = None
    try:
        result = model(x, call["k"], call["s"], count, (inner, gain), items, options=options)
    except Exception as raised:
        error = type(raised), str(raised)
    outcome = dict(error=error, result=result, arguments=(x, count, items, options), state=model.state())
    # To tell -0.0 from 0.0.
    floats = [repr(leaf) for leaf in tree_leaves([result, model.scale, model.last]) if isinstance(leaf, float)]
    return dict(outcome, floats=floats, generator=torch.get_rng_state())


def assert_same_outcome(actual, expected):
    def with_one_nan(tensor):
        return tensor.stride(), torch.where(tensor != tensor, torch.nan, tensor) if tensor.isnan().any() else tensor

    try:
        assert_same(actual, expected)
    except AssertionError:
        # Which NaN a fused kernel gives is not promised.
        assert_same(*(tree_map_only(torch.Tensor, with_one_nan, outcome) for outcome in (actual, expected)))


def compare(seed):
    """Whether a script replayed a call whose sizes and numbers were new."""
    rng = random.Random(seed)
    source = Writer(rng).forward()
    code, calls = compile(source, f"<seed {seed}>", "exec"), make_calls(rng, source)
    plain, fast = build(code), respool.accelerate(build(code))
    replayed, has_replayed_new, results = 0, False, []
    try:
        for index, call in enumerate(calls):
            actual, expected = run(fast, call, index), run(plain, call, index)
            assert_same_outcome(actual, expected)
            results.append((actual["result"], expected["result"]))
            if not has_replayed_new:
                report, is_new = summary(fast), call not in calls[:index]
                has_replayed_new = is_new and report["scripts"] > 0 and report["replayed_calls"] > replayed
                replayed = report["replayed_calls"]
        # No later call has written over an earlier result.
        assert_same_outcome(*zip(*results, strict=True))
        # A script that fails verification gives the right result too, and so would hide a fault.
        reason = summary(fast)["regions"][0]["reason"]
        if re.search("other bits|other things|does not repeat", reason):
            assert any(leaf.isnan().any() for leaf in tree_leaves(results) if torch.is_tensor(leaf)), reason
    except AssertionError as mismatch:
        made = "\n".join(map(str, calls[: index + 1]))
        raise AssertionError(f"seed {seed}: {mismatch}\n\n{source}\n\nThe calls so far:\n{made}") from mismatch
    return has_replayed_new


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_generated_uses_of_sizes_and_numbers_equal_their_twins(shard):
    examples = int(os.environ.get("RESPOOL_EXAMPLES", 0))
    seeds = range(shard, max(examples, QUICK_EXAMPLES), SHARDS)
    spread = math.sqrt(len(seeds))  # two standard deviations
    assert sum(map(compare, seeds)) >= LEAST_SHARE * len(seeds) - spread
