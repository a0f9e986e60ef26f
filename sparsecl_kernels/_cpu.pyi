# What each build of the extension holds. Written by tests/runtime/stub.py.
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

Buffer: TypeAlias = Tensor | None

class Kernels:
    class Opaque:
        @property
        def nbytes(self) -> int: ...
        @property
        def nnz(self) -> int: ...

    def add_and_norm(
        self,
        terms: Sequence[Buffer],
        width: int,
        centered: bool,
        weight: Buffer,
        bias: Buffer,
        eps: float,
        out: Buffer,
        /,
    ) -> None: ...
    def advance_memory(
        self,
        index: Opaque,
        tensors: Sequence[Buffer],
        rules: Sequence[float],
        columns: Buffer,
        learn: bool,
        bursts: Buffer,
        /,
    ) -> None: ...
    def apply_epilogue(self, sums: Buffer, residual: Buffer, activation: int, /) -> None: ...
    def apply_mask(self, dense: Buffer, mask: Buffer, out: Buffer, /) -> None: ...
    def attention(
        self,
        sizes: Sequence[int],
        query: Buffer,
        key: Buffer,
        value: Buffer,
        mask: Buffer,
        scale: float,
        causal: bool,
        int16: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def bitmap_indices(self, bitmap: Opaque, crow: Buffer, col: Buffer, /) -> None: ...
    def bitmap_of_mask(self, mask: Buffer, rows: int, columns: int, /) -> Opaque: ...
    def bitmap_of_pattern(self, crow: Buffer, col: Buffer, columns: int, /) -> Opaque: ...
    def bitmap_outer(
        self, bitmap: Opaque, batch: int, a: Buffer, b: Buffer, packed: bool, out: Buffer, /
    ) -> None: ...
    def bitmap_product(
        self,
        bitmap: Opaque,
        batch: int,
        x: Buffer,
        weight: Buffer,
        col: Buffer,
        bias: Buffer,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def blocked_outer(
        self,
        a: Buffer,
        b: Buffer,
        stack: Buffer,
        tasks: Buffer,
        masks: int,
        batch: int,
        rows: int,
        columns: int,
        out: Buffer,
        /,
    ) -> None: ...
    def blocked_product(
        self,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        stack: Buffer,
        tasks: Buffer,
        masks: int,
        batch: int,
        rows: int,
        columns: int,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def blocked_sampled_product(
        self, bitmap: Opaque, batch: int, a: Buffer, b: Buffer, values: Buffer, /
    ) -> None: ...
    def blocked_signed_product(
        self,
        x: Buffer,
        words: Buffer,
        negative: Buffer,
        batch: int,
        inputs: int,
        outputs: int,
        scale: float,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def blocked_sparse_product(
        self,
        bitmap: Opaque,
        batch: int,
        x: Buffer,
        values: Buffer,
        bias: Buffer,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def compress_strip(
        self, bitmap: Opaque, strip: Buffer, first_row: int, rows: int, values: Buffer, /
    ) -> None: ...
    def convolution_backward(
        self,
        planner: Opaque,
        crow: Buffer,
        col: Buffer,
        x: Buffer,
        shape: Sequence[int],
        x_channels_last: bool,
        values: Buffer,
        grad: Buffer,
        grad_channels_last: bool,
        grad_x: Buffer,
        grad_values: Buffer,
        /,
    ) -> None: ...
    def convolution_forward(
        self,
        planner: Opaque,
        crow: Buffer,
        col: Buffer,
        x: Buffer,
        shape: Sequence[int],
        x_channels_last: bool,
        values: Buffer,
        bias: Buffer,
        out: Buffer,
        out_channels_last: bool,
        /,
    ) -> None: ...
    def convolution_planner(
        self,
        rows: int,
        channels: int,
        entries: int,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        /,
    ) -> Opaque: ...
    def count_tasks(self, tasks: Buffer, masks: int, /) -> int: ...
    def depthwise_convolution(
        self,
        planner: Opaque,
        crow: Buffer,
        col: Buffer,
        in_: Buffer,
        shape: Sequence[int],
        in_channels_last: bool,
        values: Buffer,
        bias: Buffer,
        out: Buffer,
        out_channels_last: bool,
        /,
    ) -> None: ...
    def depthwise_gradients(
        self,
        planner: Opaque,
        crow: Buffer,
        col: Buffer,
        x: Buffer,
        shape: Sequence[int],
        values: Buffer,
        grad: Buffer,
        grad_x: Buffer,
        grad_values: Buffer,
        /,
    ) -> None: ...
    def distinct_rows(self, indices: Buffer, units: int, rows: Buffer, slots: Buffer, /) -> int: ...
    def expand_strip(
        self,
        bitmap: Opaque,
        weight: Buffer,
        packed: bool,
        first_row: int,
        rows: int,
        first_column: int,
        columns: int,
        out: Buffer,
        /,
    ) -> None: ...
    def expected_l0(self, log_alpha: Buffer, shift: float, /) -> float: ...
    def expected_l0_backward(self, grad: float, log_alpha: Buffer, shift: float, out: Buffer, /) -> None: ...
    def fanout_product(
        self,
        bitmap: Opaque,
        batch: int,
        k: int,
        active: Buffer,
        indices: Buffer,
        values: Buffer,
        bias: Buffer,
        out: Buffer,
        /,
    ) -> None: ...
    def fanout_product_backward(
        self,
        bitmap: Opaque,
        batch: int,
        k: int,
        grad: Buffer,
        active: Buffer,
        indices: Buffer,
        values: Buffer,
        grad_active: Buffer,
        grad_values: Buffer,
        /,
    ) -> None: ...
    def fingerprint(self, tensors: Sequence[Buffer], out: Buffer, /) -> None: ...
    def gather_values(
        self, crow: Buffer, col: Buffer, columns: int, dense: Buffer, values: Buffer, /
    ) -> None: ...
    def gaussian_sample(
        self, mu: Buffer, rho: Buffer, seed: Buffer, mixture: Sequence[float], out: Buffer, /
    ) -> float: ...
    def gaussian_sample_backward(
        self,
        grad: Buffer,
        grad_divergence: Buffer,
        mu: Buffer,
        rho: Buffer,
        seed: Buffer,
        mixture: Sequence[float],
        grad_mu: Buffer,
        grad_rho: Buffer,
        /,
    ) -> None: ...
    def hard_concrete(
        self,
        log_alpha: Buffer,
        weight: Buffer,
        seed: Buffer,
        temperature: float,
        low: float,
        high: float,
        out: Buffer,
        /,
    ) -> None: ...
    def hard_concrete_backward(
        self,
        grad: Buffer,
        log_alpha: Buffer,
        weight: Buffer,
        seed: Buffer,
        temperature: float,
        low: float,
        high: float,
        grad_log_alpha: Buffer,
        grad_weight: Buffer,
        /,
    ) -> None: ...
    def indexed_gradients(
        self,
        crow: Buffer,
        col: Buffer,
        columns: int,
        batch: int,
        grad: Buffer,
        values: Buffer,
        bias: Buffer,
        sums: Buffer,
        x: Buffer,
        dots: Buffer,
        /,
    ) -> None: ...
    def indexed_product(
        self,
        crow: Buffer,
        col: Buffer,
        columns: int,
        batch: int,
        x: Buffer,
        values: Buffer,
        bias: Buffer,
        out: Buffer,
        /,
    ) -> None: ...
    def instruction_sets(self) -> list[str]: ...
    def int8_convolution(
        self,
        x: Buffer,
        residual: Buffer,
        out: Buffer,
        plan: Opaque,
        scales: Buffer,
        bias: Buffer,
        activation: int,
        down: Sequence[int],
        across: Sequence[int],
        /,
    ) -> None: ...
    def int8_dequantize(
        self,
        sums: Buffer,
        zeros: Buffer,
        steps: Buffer,
        row_sums: Buffer,
        residual: Buffer,
        scales: Buffer,
        bias: Buffer,
        activation: int,
        norm_kind: int,
        norm_weight: Buffer,
        norm_bias: Buffer,
        eps: float,
        out: Buffer,
        /,
    ) -> None: ...
    def int8_embedding(
        self, ids: Buffer, values: Buffer, scales: Buffer, column_scales: Buffer, width: int, out: Buffer, /
    ) -> None: ...
    def int8_extensions(self) -> list[str]: ...
    def int8_feed_forward(
        self,
        x: Buffer,
        residual: Buffer,
        out: Buffer,
        up_plan: Opaque,
        up_scales: Buffer,
        up_input_scales: Buffer,
        up_bias: Buffer,
        down_plan: Opaque,
        down_scales: Buffer,
        down_input_scales: Buffer,
        down_bias: Buffer,
        activation: int,
        gated: bool,
        before_kind: int,
        before_weight: Buffer,
        before_bias: Buffer,
        before_eps: float,
        after_kind: int,
        after_weight: Buffer,
        after_bias: Buffer,
        after_eps: float,
        /,
    ) -> None: ...
    def int8_linear(
        self,
        x: Buffer,
        residual: Buffer,
        out: Buffer,
        plan: Opaque,
        scales: Buffer,
        input_scales: Buffer,
        bias: Buffer,
        activation: int,
        before_kind: int,
        before_weight: Buffer,
        before_bias: Buffer,
        before_eps: float,
        after_kind: int,
        after_weight: Buffer,
        after_bias: Buffer,
        after_eps: float,
        /,
    ) -> None: ...
    def int8_plan(
        self,
        values: Buffer,
        crow: Buffer,
        col: Buffer,
        rows: int,
        channels: int,
        taps: int,
        run: int,
        groups: int,
        /,
    ) -> Opaque: ...
    def int8_quantize(
        self,
        x: Buffer,
        input_scales: Buffer,
        norm_kind: int,
        norm_weight: Buffer,
        norm_bias: Buffer,
        eps: float,
        levels: Buffer,
        zeros: Buffer,
        steps: Buffer,
        /,
    ) -> None: ...
    def is_finite(self, elements: Buffer, count: int, /) -> bool: ...
    def k_winners(
        self,
        x: Buffer,
        boost: Buffer,
        k: int,
        outer: int,
        n: int,
        inner: int,
        relu: bool,
        out: Buffer,
        bits: Buffer,
        counts: Buffer,
        /,
    ) -> None: ...
    def keep_winners(
        self, x: Buffer, bits: Buffer, outer: int, n: int, inner: int, out: Buffer, /
    ) -> None: ...
    def lanes(self) -> int: ...
    def list_marked(
        self, marks: Buffer, starts: Buffer, rows: int, columns: int, positions: Buffer, /
    ) -> None: ...
    def mark_passing(
        self,
        scores: Buffer,
        thresholds: Buffer,
        rows: int,
        columns: int,
        magnitude: bool,
        marks: Buffer,
        starts: Buffer,
        /,
    ) -> int: ...
    def masked_sums(self, weight: Buffer, grad: Buffer, stack: Buffer, out: Buffer, /) -> None: ...
    def matrix_features(self) -> Sequence[str]: ...
    def multitask_product(
        self,
        x: Buffer,
        weight: Buffer,
        bias: Buffer,
        stack: Buffer,
        tasks: Buffer,
        batch: int,
        inputs: int,
        outputs: int,
        masks: int,
        out: Buffer,
        /,
    ) -> None: ...
    def pack_signed(
        self, weight: Buffer, scores: Buffer, threshold: float, kept: Buffer, negative: Buffer, /
    ) -> float: ...
    def predictive_cells(
        self, index: Opaque, tensors: Sequence[Buffer], rules: Sequence[float], out: Buffer, /
    ) -> None: ...
    def prefer_huge_pages(self, fresh: Buffer, /) -> None: ...
    def random_absent(
        self,
        keys: Buffer,
        crow: Buffer,
        col: Buffer,
        columns: int,
        low_bits: int,
        high_bits: int,
        k: int,
        out: Buffer,
        /,
    ) -> None: ...
    def round_with_bounds(
        self,
        matrix: Buffer,
        bias: Buffer,
        rows: int,
        features: int,
        padded: int,
        is_weight: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def scatter_values(
        self, crow: Buffer, col: Buffer, columns: int, values: Buffer, dense: Buffer, /
    ) -> None: ...
    def segment_index(self, capacity: int, synapses: int, columns: int, per_column: int, /) -> Opaque: ...
    def select_winners(
        self, x: Buffer, boost: Buffer, k: int, n: int, relu: bool, values: Buffer, indices: Buffer, /
    ) -> None: ...
    def signed_batch(
        self,
        x: Buffer,
        words: Buffer,
        negative: Buffer,
        batch: int,
        inputs: int,
        outputs: int,
        scale: float,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def signed_linear(
        self,
        x: Buffer,
        words: Buffer,
        negative: Buffer,
        batch: int,
        inputs: int,
        outputs: int,
        scale: float,
        out: Buffer,
        /,
    ) -> None: ...
    def signed_transposed(
        self,
        x: Buffer,
        words: Buffer,
        negative: Buffer,
        batch: int,
        rows: int,
        columns: int,
        scale: float,
        out: Buffer,
        /,
    ) -> None: ...
    def signed_weight(self, words: Buffer, negative: Buffer, scale: float, out: Buffer, /) -> None: ...
    def stacked_linear(
        self,
        x: Buffer,
        weight: Buffer,
        stack: Buffer,
        shared: bool,
        batch: int,
        inputs: int,
        outputs: int,
        tasks: int,
        out: Buffer,
        /,
    ) -> None: ...
    def sum_channels(self, images: Buffer, inner: int, out: Buffer, /) -> None: ...
    def supermask(self, weight: Buffer, scores: Buffer, threshold: float, out: Buffer, /) -> None: ...
    def superpose(self, weight: Buffer, stack: Buffer, alpha: Buffer, out: Buffer, /) -> None: ...
    def take_marked(
        self,
        scores: Buffer,
        marks: Buffer,
        starts: Buffer,
        rows: int,
        columns: int,
        values: Buffer,
        indices: Buffer,
        lengths: Buffer,
        /,
    ) -> None: ...
    def tiled_linear(
        self,
        tiles: Opaque,
        batch: int,
        x: Buffer,
        values: Buffer,
        bias: Buffer,
        residual: Buffer,
        activation: int,
        out: Buffer,
        /,
    ) -> None: ...
    def tiled_product(
        self,
        tiles: Opaque,
        batch: int,
        inputs: Buffer,
        values: Buffer,
        bias: Buffer,
        sums: Buffer,
        own: Buffer,
        dots: Buffer,
        /,
    ) -> None: ...
    def tiles_of_pattern(self, crow: Buffer, col: Buffer, columns: int, transposed: bool, /) -> Opaque: ...
    def topk_gradient(
        self,
        x: Buffer,
        grad: Buffer,
        crow: Buffer,
        col: Buffer,
        batch: int,
        columns: int,
        k: int,
        out: Buffer,
        /,
    ) -> None: ...
    def topk_mask(
        self, scores: Sequence[Buffer], k: int, magnitude: bool, masks: Sequence[Buffer], /
    ) -> None: ...
    def train_scores(
        self,
        x: Buffer,
        labels: Buffer,
        widths: Sequence[int],
        thresholds: Sequence[float],
        states: Sequence[Buffer],
        masked: Sequence[Buffer],
        rate: float,
        smoothing: float,
        epsilon: float,
        limit: float,
        /,
    ) -> float: ...
    def transpose_each(self, stack: Buffer, height: int, width: int, out: Buffer, /) -> None: ...
    def transpose_matrix(self, matrix: Buffer, rows: int, columns: int, out: Buffer, /) -> None: ...
    def wide_gradients(
        self,
        values: Buffer,
        indices: Buffer,
        at: Buffer,
        a: Buffer,
        weight: Buffer,
        mask: Buffer,
        seed: Buffer,
        sizes: Sequence[int],
        listed: Buffer,
        batch: int,
        k: int,
        sampled: int,
        dots: Buffer,
        outer: Buffer,
        /,
    ) -> None: ...
    def wide_product(
        self,
        values: Buffer,
        indices: Buffer,
        weight: Buffer,
        mask: Buffer,
        seed: Buffer,
        sizes: Sequence[int],
        batch: int,
        k: int,
        out: Buffer,
        /,
    ) -> None: ...
    def wide_sampled(
        self,
        given: Buffer,
        indices: Buffer,
        at: Buffer,
        weight: Buffer,
        mask: Buffer,
        seed: Buffer,
        sizes: Sequence[int],
        batch: int,
        k: int,
        sampled: int,
        backward: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def wide_sampled_outer(
        self,
        values: Buffer,
        indices: Buffer,
        at: Buffer,
        a: Buffer,
        mask: Buffer,
        seed: Buffer,
        sizes: Sequence[int],
        listed: Buffer,
        batch: int,
        k: int,
        sampled: int,
        out: Buffer,
        /,
    ) -> None: ...
    def wide_select(
        self,
        values: Buffer,
        indices: Buffer,
        weight: Buffer,
        mask: Buffer,
        seed: Buffer,
        sizes: Sequence[int],
        batch: int,
        active: int,
        k: int,
        chosen: Buffer,
        positions: Buffer,
        /,
    ) -> Sequence[int]: ...
    def winners_dots(
        self,
        a: Buffer,
        indices: Buffer,
        lengths: Buffer,
        weight: Buffer,
        batch: int,
        units: int,
        features: int,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def winners_of_dense(
        self, dense: Buffer, indices: Buffer, lengths: Buffer, batch: int, units: int, out: Buffer, /
    ) -> None: ...
    def winners_outer(
        self,
        values: Buffer,
        indices: Buffer,
        lengths: Buffer,
        a: Buffer,
        batch: int,
        units: int,
        features: int,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def winners_product(
        self,
        values: Buffer,
        indices: Buffer,
        lengths: Buffer,
        weight: Buffer,
        bias: Buffer,
        batch: int,
        units: int,
        features: int,
        transposed: bool,
        out: Buffer,
        /,
    ) -> None: ...
    def winners_to_dense(
        self, values: Buffer, indices: Buffer, lengths: Buffer, batch: int, units: int, out: Buffer, /
    ) -> None: ...
