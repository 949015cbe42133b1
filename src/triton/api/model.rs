//! Models and their instances, which Triton owns and lends to the entry points.

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyhow::Result;
use serde_json::Value;

use super::{check, owned_string};
use crate::triton::sys;
use crate::triton::sys::TRITON;

const CONFIG_FORMAT: u32 = 1;

pub struct Model(*mut sys::TRITONBACKEND_Model);

impl Model {
    /// # Safety
    /// The model outlives the value.
    pub unsafe fn borrow(raw: *mut sys::TRITONBACKEND_Model) -> Self {
        Self(raw)
    }

    /// The folder that holds `config.pbtxt`.
    pub fn folder(&self) -> Result<PathBuf> {
        let (mut kind, mut folder) = (sys::TRITONBACKEND_ARTIFACT_FILESYSTEM, null());
        // SAFETY: the model is live, and owns the string that it returns.
        unsafe {
            check(TRITON.TRITONBACKEND_ModelRepository(self.0, &mut kind, &mut folder))?;
            Ok(owned_string(folder).into())
        }
    }

    pub fn version(&self) -> Result<u64> {
        let mut version = 0;
        // SAFETY: the model is live.
        unsafe { check(TRITON.TRITONBACKEND_ModelVersion(self.0, &mut version))? };
        Ok(version)
    }

    pub fn config(&self) -> Result<Value> {
        let (mut raw, mut json, mut size) = (null_mut(), null(), 0);
        // SAFETY: the model is live. The message is ours, and owns the text until it is dropped.
        unsafe {
            check(TRITON.TRITONBACKEND_ModelConfig(self.0, CONFIG_FORMAT, &mut raw))?;
            let message = Message(raw);
            check(TRITON.TRITONSERVER_MessageSerializeToJson(message.0, &mut json, &mut size))?;
            Ok(serde_json::from_slice(std::slice::from_raw_parts(json.cast(), size))?)
        }
    }

    pub fn may_complete_config(&self) -> Result<bool> {
        let mut allowed = false;
        // SAFETY: the model is live.
        unsafe { check(TRITON.TRITONBACKEND_ModelAutoCompleteConfig(self.0, &mut allowed))? };
        Ok(allowed)
    }

    pub fn set_config(&self, config: &Value) -> Result<()> {
        let (json, mut raw) = (config.to_string(), null_mut());
        // SAFETY: the model is live. Triton copies the text, and the message stays ours.
        unsafe {
            let text = json.as_ptr().cast();
            check(TRITON.TRITONSERVER_MessageNewFromSerializedJson(&mut raw, text, json.len()))?;
            let message = Message(raw);
            check(TRITON.TRITONBACKEND_ModelSetConfig(self.0, CONFIG_FORMAT, message.0))
        }
    }

    pub fn state(&self) -> Result<*mut c_void> {
        let mut state = null_mut();
        // SAFETY: the model is live.
        unsafe { check(TRITON.TRITONBACKEND_ModelState(self.0, &mut state))? };
        Ok(state)
    }

    pub fn set_state(&self, state: *mut c_void) -> Result<()> {
        // SAFETY: the model is live, and Triton only stores the pointer.
        unsafe { check(TRITON.TRITONBACKEND_ModelSetState(self.0, state)) }
    }
}

struct Message(*mut sys::TRITONSERVER_Message);

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        let _ = unsafe { check(TRITON.TRITONSERVER_MessageDelete(self.0)) };
    }
}

#[derive(Clone, Copy)]
pub struct Instance(pub(super) *mut sys::TRITONBACKEND_ModelInstance);

impl Instance {
    /// # Safety
    /// The instance outlives the value and its copies.
    pub unsafe fn borrow(raw: *mut sys::TRITONBACKEND_ModelInstance) -> Self {
        Self(raw)
    }

    pub fn model(self) -> Result<Model> {
        let mut model = null_mut();
        // SAFETY: the instance is live, and a model outlives its instances.
        unsafe { check(TRITON.TRITONBACKEND_ModelInstanceModel(self.0, &mut model))? };
        Ok(Model(model))
    }

    pub fn state(self) -> Result<*mut c_void> {
        let mut state = null_mut();
        // SAFETY: the instance is live.
        unsafe { check(TRITON.TRITONBACKEND_ModelInstanceState(self.0, &mut state))? };
        Ok(state)
    }

    pub fn set_state(self, state: *mut c_void) -> Result<()> {
        // SAFETY: the instance is live, and Triton only stores the pointer.
        unsafe { check(TRITON.TRITONBACKEND_ModelInstanceSetState(self.0, state)) }
    }
}
