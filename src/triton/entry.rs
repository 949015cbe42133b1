//! The functions that Triton calls. Each catches panics, which must not unwind into Triton.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};

use super::api::{Code, Instance, Model, Request, TritonError, check, start_logging};
use super::loaded_model::LoadedModel;
use super::panics::contain;
use super::responder::Responder;
use super::sys::{TRITON, TRITONSERVER_Error};
use super::{draining, sys};

type Status = *mut TRITONSERVER_Error;

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    match contain(work).flatten() {
        Ok(()) => null_mut(),
        Err(error) => TritonError::new(Code::Internal, &format!("{error:#}")).into_raw(),
    }
}

/// Triton may exit right after a model has failed to load or has been unloaded, and the queued
/// lines would be lost. The threads that load and unload serve no requests, so they may wait.
fn status_with_flush(work: impl FnOnce() -> Result<()>) -> Status {
    let status = status(work);
    log::logger().flush();
    status
}

fn into_state<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// # Safety
/// `state` came from [`into_state`] of a `T` and is not used again, or is null: Triton also
/// finalizes what failed to initialize.
unsafe fn drop_state<T>(state: *mut c_void) {
    if !state.is_null() {
        // SAFETY: the caller promises that this is the box's only owner.
        drop(unsafe { Box::from_raw(state.cast::<T>()) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn TRITONBACKEND_Initialize(_: *mut sys::TRITONBACKEND_Backend) -> Status {
    status(|| {
        start_logging();
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both are valid places for the result.
        unsafe { check(TRITON.TRITONBACKEND_ApiVersion(&mut major, &mut minor))? };
        let ours = sys::TRITONBACKEND_API_VERSION_MAJOR;
        ensure!(major == ours, "Wingbeat needs backend API {ours}.x, not {major}.{minor}");
        log::info!("Wingbeat {} on backend API {major}.{minor}", env!("CARGO_PKG_VERSION"));
        if TRITON.TRITONBACKEND_ResponseFactoryIsCancelled.is_err() {
            log::warn!("before release 23.10 Triton cannot cancel: every request runs to its end");
        }
        draining::reset()
    })
}

/// Asks for one instance where a config names none. The engine picks its device itself, and Triton
/// would otherwise open every GPU.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_GetBackendAttribute(
    _: *mut sys::TRITONBACKEND_Backend,
    attributes: *mut sys::TRITONBACKEND_BackendAttribute,
) -> Status {
    let kind = sys::TRITONSERVER_INSTANCEGROUPKIND_CPU;
    // SAFETY: Triton lends the attributes for this call, and no devices are listed.
    status(|| unsafe {
        check(TRITON.TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(
            attributes,
            kind,
            1,
            null(),
            0,
        ))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInitialize(model: *mut sys::TRITONBACKEND_Model) -> Status {
    // SAFETY: Triton lends the model for this call.
    let model = unsafe { Model::borrow(model) };
    status_with_flush(|| model.set_state(into_state(LoadedModel::load(&model)?)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelFinalize(model: *mut sys::TRITONBACKEND_Model) -> Status {
    status_with_flush(|| {
        // SAFETY: this is Triton's last call about the model, and its instances are gone.
        unsafe { drop_state::<LoadedModel>(Model::borrow(model).state()?) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceInitialize(
    instance: *mut sys::TRITONBACKEND_ModelInstance,
) -> Status {
    // SAFETY: Triton lends the instance for this call.
    let instance = unsafe { Instance::borrow(instance) };
    status(|| instance.set_state(into_state(Responder::start()?)))
}

/// Returns once each of the instance's requests has been answered.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceFinalize(
    instance: *mut sys::TRITONBACKEND_ModelInstance,
) -> Status {
    status(|| {
        // SAFETY: this is Triton's last call about the instance.
        unsafe { drop_state::<Responder>(Instance::borrow(instance).state()?) };
        Ok(())
    })
}

/// Newer releases of Triton ask this for their own health routes.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceReady(
    instance: *mut sys::TRITONBACKEND_ModelInstance,
) -> Status {
    status(|| {
        // SAFETY: Triton lends the instance for this call, and its model was initialized above.
        unsafe { &*Instance::borrow(instance).model()?.state()?.cast::<LoadedModel>() }.health()
    })
}

/// Queues the requests and returns, so that Triton hands over the next while these are running.
#[unsafe(no_mangle)]
unsafe extern "C" fn TRITONBACKEND_ModelInstanceExecute(
    instance: *mut sys::TRITONBACKEND_ModelInstance,
    requests: *mut *mut sys::TRITONBACKEND_Request,
    count: u32,
) -> Status {
    status(|| {
        // SAFETY: the instance lives until it is finalized, which waits for its requests. It and
        // its model were initialized above, with states of these types.
        let (instance, loaded, responder) = unsafe {
            let instance = Instance::borrow(instance);
            let loaded = &*instance.model()?.state()?.cast::<LoadedModel>();
            (instance, loaded, &*instance.state()?.cast::<Responder>())
        };
        // After an error Triton would release every request itself, so none is returned from here.
        for index in 0..count as usize {
            // SAFETY: the array holds `count` requests, which become the backend's.
            let request = unsafe { Request::own(*requests.add(index), instance) };
            if let Err(error) = contain(|| loaded.execute(request, responder)).flatten() {
                log::error!("cannot start a request: {error:#}");
            }
        }
        Ok(())
    })
}
