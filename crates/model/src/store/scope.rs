//! A prefix in the tree of weight names, so that a family's code mirrors its checkpoint's
//! structure.

use anyhow::{Result, ensure};

use super::Store;
use super::quantised::Module;
use crate::tensor::coding::{Group, Levels};
use crate::{Linear, Tensor};

#[derive(Clone)]
pub struct Scope<'a> {
    store: &'a Store,
    /// This is empty, or ends in a dot.
    prefix: String,
}

impl<'a> Scope<'a> {
    pub(super) fn new(store: &'a Store) -> Self {
        Self { store, prefix: String::new() }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { store: self.store, prefix: format!("{}{name}.", self.prefix) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.store.entries.contains_key(&self.name(name))
    }

    /// Whether there is a weight matrix here, under the name that any format uses.
    pub fn has_weight(&self) -> bool {
        ["weight", "qweight", "weight_packed"].iter().any(|name| self.has(name))
    }

    pub fn is_empty(&self) -> bool {
        self.entries().next().is_none()
    }

    /// Marks the weights under this scope as intentionally unused.
    pub fn ignore(&self) {
        self.entries().for_each(|entry| entry.used.set(true));
    }

    /// The tensor, with all axes but the last flattened into rows. Reading it fails on a value that
    /// is not finite.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = self.name(name);
        Ok(finite(&self.store.take(&name, shape)?, name))
    }

    /// As [`Self::tensor`], for experts in MXFP4.
    pub fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor> {
        let name = self.name(name);
        Ok(finite(&super::mxfp4::experts(self.store, &name, shape)?, name))
    }

    pub fn vector(&self, name: &str, size: usize) -> Result<Vec<f32>> {
        self.tensor(name, &[size])?.to_vec()
    }

    pub fn weight(&self, rows: usize, columns: usize) -> Result<Tensor> {
        let module = Module { store: self.store, prefix: &self.prefix, rows, columns };
        match self.store.method.map(|method| module.quantised(method)).transpose()?.flatten() {
            Some(tensor) => Ok(finite(&tensor, self.name("weight"))),
            None => self.tensor("weight", &[rows, columns]),
        }
    }

    pub fn bias(&self, size: usize, present: bool) -> Result<Option<Vec<f32>>> {
        present.then(|| self.vector("bias", size)).transpose()
    }

    pub fn linear(&self, outputs: usize, inputs: usize, bias: bool) -> Result<Linear> {
        Ok(Linear::plain(self.weight(outputs, inputs)?, self.bias(outputs, bias)?))
    }

    fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn entries(&self) -> impl Iterator<Item = &super::Entry> {
        let from_here = self.store.entries.range(self.prefix.clone()..);
        from_here.take_while(|(name, _)| name.starts_with(&self.prefix)).map(|(_, entry)| entry)
    }
}

fn finite(tensor: &Tensor, name: String) -> Tensor {
    let check = move |is_finite: bool| {
        ensure!(
            is_finite,
            "the weight {name} holds a value that is not finite; the checkpoint is damaged"
        );
        Ok(())
    };
    let is_fp8 = tensor.coded().is_some_and(|coded| coded.coding.levels == Levels::Fp8);
    // A fold has no early exit, and so is vectorised.
    let is_sound = move |Group { scale, offset, levels, .. }: &Group| {
        let has_nan = is_fp8 && levels.iter().fold(false, |nan, bits| nan | (bits & 127 == 127));
        scale.is_finite() && offset.is_finite() && !has_nan
    };
    let again = check.clone();
    tensor.inspected(
        move |values| check(values.iter().fold(true, |finite, value| finite & value.is_finite())),
        move |groups| again(groups.iter().all(is_sound)),
    )
}
