//! The operations that a step needs. Each is batch-invariant: a row's result is bit-identical
//! whatever else is in the step.

use std::ops::Range;

use anyhow::Result;
use wingbeat_model::{Convert, DeltaNet, Mlp};

use crate::{ActivationRounding, Capacity, NO_ROUNDING, Outcome, Step};

/// A device with its KV cache, created for one model's shapes. It loads weights through
/// [`Convert`].
///
/// The operations return no errors. A device keeps its first error and reports it from `run` or
/// `collect`.
pub trait Device:
    Convert<Linear: Send, Norm: Send, Routing: Send, Vector: Send> + Send + Sized
{
    /// Rows of activations.
    type Buffer: Send;

    /// For the start-up log: the hardware, the instruction set and the number format.
    fn describe(&self) -> String;

    /// The most rows that a step will have, and the most samples whose logits are held at once.
    fn row_limits(&self) -> (usize, usize);

    fn buffer(&mut self, rows: usize, width: usize, precision: Precision) -> Result<Self::Buffer>;

    fn capacity(&self) -> Capacity;

    fn activation_rounding(&self) -> ActivationRounding {
        NO_ROUNDING
    }

    /// Performs the step's page copies and starts `forward`. The calls that `forward` makes may
    /// depend only on the step's numbers of rows and samples.
    ///
    /// # Safety
    ///
    /// A GPU checks no bounds. So `forward` must be the forward pass of the model that this device
    /// was created for, using weights and buffers that it created, and they must be the same ones
    /// at every call.
    unsafe fn run(&mut self, step: &Step, forward: impl FnOnce(&mut Self)) -> Result<()>;

    /// Waits for the oldest step that has been started and not collected.
    fn collect(&mut self, outcome: &mut Outcome) -> Result<()>;

    /// See [`Runner::release_cache`](crate::Runner::release_cache).
    fn release_cache(&mut self) -> Result<()> {
        Ok(())
    }

    /// Sets each row to its token's embedding from `tokens`, times the model's embedding scale,
    /// plus its position's embedding from `positions`.
    fn embed(
        &mut self,
        step: &Step,
        tokens: &Self::Linear,
        positions: Option<&Self::Linear>,
        out: &mut Self::Buffer,
    );

    /// A linear layer. If the weights have several blocks, each maps its own range of input columns
    /// to its own range of outputs.
    fn linear(
        &mut self,
        rows: usize,
        input: Input<Self>,
        weights: &Self::Linear,
        out: Output<Self>,
    );

    /// Normalises queries and keys, applies the rotary embedding, writes keys and values to the
    /// cache, and then attends over the cache. `qkv` may be overwritten.
    fn attend(
        &mut self,
        step: &Step,
        layer: LayerAttention<Self>,
        qkv: &mut Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// Runs a layer's recurrence over each segment, starting from the segment's state, and writes
    /// the states that the step saves.
    fn recur(
        &mut self,
        step: &Step,
        layer: LayerRecurrence<Self>,
        input: &Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// Multiplies `values` by the sigmoids of their logits.
    fn gate(&mut self, rows: usize, gate: Gate<Self>, values: &mut Self::Buffer);

    /// Adds the weighted outputs of each row's experts to `hidden`, summed in order of expert
    /// index. The router and the experts read `norm(hidden)`, and `scores` receives the router's
    /// output.
    fn mix_experts(
        &mut self,
        rows: usize,
        experts: Experts<Self>,
        scores: &mut Self::Buffer,
        hidden: &mut Self::Buffer,
    );

    /// Called after the last layer's attention or recurrence, from where only the sampled rows
    /// matter. Returns how many leading rows of the buffers must still be computed. A device may
    /// move the sampled rows to the front, and its [`Device::gather`] must then look for them
    /// there.
    fn keep_sampled_rows(&mut self, step: &Step, _buffers: [&mut Self::Buffer; 3]) -> usize {
        if step.samples.is_empty() { 0 } else { step.rows() }
    }

    /// Copies the rows of the step's `samples` to the start of `out`.
    fn gather(
        &mut self,
        step: &Step,
        samples: Range<usize>,
        from: &Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// Picks tokens and reports log-probabilities for the step's `samples`. `logits` may be
    /// overwritten.
    fn sample(&mut self, step: &Step, samples: Range<usize>, logits: &mut Self::Buffer);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// `f32`: the residual stream, router scores and logits.
    Full,
    /// The device may hold these in the weights' type.
    Working,
}

pub struct Input<'a, D: Device> {
    pub buffer: &'a D::Buffer,
    /// This is applied as the input is read, and does not modify the buffer.
    pub norm: Option<&'a D::Norm>,
}

pub enum Output<'a, D: Device> {
    /// Writes the result starting at this column.
    Store(&'a mut D::Buffer, usize),
    Add(&'a mut D::Buffer),
}

pub struct LayerAttention<'a, D: Device> {
    pub index: usize,
    pub query_norm: Option<&'a D::Norm>,
    pub key_norm: Option<&'a D::Norm>,
    pub score_scale: f32,
    pub window: Option<usize>,
    pub sinks: Option<&'a D::Vector>,
    /// Whether this is the model's last layer, where only the sampled rows need an output.
    pub is_last: bool,
}

pub struct LayerRecurrence<'a, D: Device> {
    pub index: usize,
    pub weights: &'a DeltaNet<D::Linear, D::Norm, D::Vector>,
}

/// A sigmoid gate on each row's first `width` values. A row has one logit for each value, or a
/// single logit for all of them if `is_shared` is set.
pub struct Gate<'a, D: Device> {
    pub logits: &'a D::Buffer,
    pub width: usize,
    pub is_shared: bool,
}

pub struct Experts<'a, D: Device> {
    pub norm: &'a D::Norm,
    pub router: &'a D::Linear,
    pub routing: &'a D::Routing,
    pub weights: &'a Mlp<D::Linear>,
}

impl<'a, D: Device> Input<'a, D> {
    pub fn plain(buffer: &'a D::Buffer) -> Self {
        Self { buffer, norm: None }
    }

    pub fn normed(buffer: &'a D::Buffer, norm: &'a D::Norm) -> Self {
        Self { buffer, norm: Some(norm) }
    }
}
