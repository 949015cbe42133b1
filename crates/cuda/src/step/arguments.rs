//! The kernels' parameters, field for field as `kernels/` declares and explains them.

use crate::driver::Address;

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

structs! {
    Coding {
        record_bytes: i32,
        bits: i32,
        levels: i32,
        centre: f32,
        offsets: i32,
        wide: i32,
        half_bytes: i32,
        steps: i32,
        first_step: i32,
    }
    Weights { records: Address, tiles: i32, steps: i32, coding: Coding }
    Table { weights: Weights, format: i32 }
    Norm { weight: Address, bias: Address, size: i32, centred: i32, epsilon: f32 }
    Heads {
        cache: Address,
        queries: Address,
        heads: i32,
        kv_heads: i32,
        key_size: i32,
        value_size: i32,
        key_pitch: i32,
        slot_pitch: i32,
        value_start: i32,
    }
    Rope { frequencies: Address, offset: i32, pairs: i32, adjacent: i32, scale: f32 }
    Placement { heads: Heads, rope: Rope, rows: Address, overflows: Address }
    Mixture { weights: Address, hidden: Address, counters: Address, chosen: i32 }
    Routing {
        choice_bias: Address,
        experts: i32,
        chosen: i32,
        use_sigmoid: i32,
        groups: i32,
        groups_kept: i32,
        group_best: i32,
        normalise: i32,
        scale: f32,
    }
    GroupExperts {
        choices: Address,
        members: Address,
        groups: Address,
        count: i32,
        experts: i32,
        group_rows: i32,
        most_groups: i32,
    }

    Attention {
        placement: Placement,
        step_buffer: Address,
        tiles: Address,
        sinks: Address,
        partials: Address,
        counters: Address,
        carried: Address,
        output: Address,
        output_stride: i32,
        window: i32,
        pool: i32,
        rows: i32,
        value_pitch: i32,
        value_warps: i32,
        slabs: i32,
        key_slabs: i32,
        shared_bytes: i32,
        score_scale: f32,
    }
    CopyPages { heads: Heads, copies: Address, count: i32, layer_pages: i32 }
    Embed {
        tokens: Table,
        positions: Table,
        ids: Address,
        rows: Address,
        picks: Address,
        output: Address,
        output_stride: i32,
        scale: f32,
    }
    Gate { logits: Address, values: Address, logit_stride: i32, value_stride: i32, width: i32, is_shared: i32 }
    Gather { input: Address, output: Address, rows: Address, stride: i32 }
    Matmul {
        weights: Weights,
        bias: Address,
        input: Address,
        output: Address,
        groups: Address,
        members: Address,
        norm: Norm,
        placement: Placement,
        query_norm: Norm,
        key_norm: Norm,
        head_counters: Address,
        mixture: Mixture,
        run_sums: Address,
        run_counters: Address,
        next_weights: Address,
        next_bytes: i32,
        specialisation: Specialisation,
        fan_out: i32,
        rows: i32,
        inputs: i32,
        outputs: i32,
        splits: i32,
        shares: i32,
        block_outputs: i32,
        stages: i32,
        stage_bytes: i32,
        ring_bytes: i32,
        input_stride: i32,
        output_stride: i32,
        output_column: i32,
        activation: Activation,
        gated: i32,
        destination: Destination,
    }
    Place { to: Placement, input: Address, query_norm: Norm, key_norm: Norm, input_stride: i32 }
    Prepare {
        input: Address,
        output: Address,
        norm: Norm,
        order: Address,
        input_is_full: i32,
        input_stride: i32,
        output_stride: i32,
        blocks: i32,
        block_size: i32,
    }
    Recur {
        step_buffer: Address,
        input: Address,
        output: Address,
        matrices: Address,
        journals: Address,
        convolution: Address,
        rates: Address,
        step_biases: Address,
        norm: Norm,
        input_stride: i32,
        output_stride: i32,
        key_heads: i32,
        value_heads: i32,
        key_size: i32,
        value_size: i32,
        taps: i32,
        is_tiled: i32,
    }
    Route {
        logits: Matmul,
        routing: Routing,
        grouping: GroupExperts,
        weights: Address,
        counters: Address,
    }
    Sample {
        step_buffer: Address,
        requests: Address,
        logits: Address,
        adjusted: Address,
        picks: Address,
        results: Address,
        findings: Address,
        lists: Address,
        counters: Address,
        stride: i32,
        vocabulary: i32,
    }
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activation {
    #[default]
    Identity,
    Silu,
    Gelu,
    GeluTanh,
    ClampedSwiglu,
}

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Destination {
    #[default]
    StoreHalf,
    StoreFull,
    AddFull,
    PlaceHeads,
    NormHeads,
    MixExperts,
}

/// A quantised layout for which the streaming matmul has a loop of its own.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Specialisation {
    #[default]
    Generic,
    /// These three are `--quantize int4`'s. The first two are also GGUF's Q4_K and Q5_K.
    KQuant4,
    KQuant5,
    KQuant6,
    GgufQ6K,
    /// GPTQ and AWQ.
    ZeroPoint4,
    /// `--quantize int8`.
    Int8,
    GgufQ8,
}
