//! cuDNN's one kind of object: create it, set its attributes, finalize it, then read from it.

use std::ffi::c_void;
use std::sync::Arc;

use crate::Result;
use crate::libraries::Loaded;
use crate::sys::Handle;
use crate::sys::cudnn::*;

pub(super) type Library = Arc<Loaded<Functions>>;

/// An attribute's value. The variant fixes both the C type and the tag that cuDNN is told.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Session(Handle),
    Bool(bool),
    Integer(i64),
    Integers(&'a [i64]),
    Single(f32),
    Double(f64),
    /// A C enumeration: its `CUDNN_TYPE_*` tag, then its value.
    Enum(i32, i32),
    Addresses(&'a [u64]),
    Child(&'a Descriptor),
    Children(&'a [Descriptor]),
}

/// Clones share the descriptor. It keeps alive the descriptors it was made from, as cuDNN may still point to them.
#[derive(Clone)]
pub(super) struct Descriptor(Arc<Owned>);

struct Owned {
    library: Library,
    handle: Handle,
    children: Vec<Descriptor>,
}

impl Owned {
    fn new(library: &Library, kind: i32) -> Result<Self> {
        let mut handle = Handle::NULL;
        // SAFETY: the pointer is valid.
        unsafe { call!(library, cudnnBackendCreateDescriptor(kind, &mut handle)) }?;
        Ok(Self { library: library.clone(), handle, children: Vec::new() })
    }

    fn set(&mut self, name: i32, value: Value<'_>) -> Result<()> {
        match value {
            Value::Session(handle) => self.set_array(name, CUDNN_TYPE_HANDLE, &[handle]),
            Value::Bool(flag) => self.set_array(name, CUDNN_TYPE_BOOLEAN, &[flag]),
            Value::Integer(number) => self.set_array(name, CUDNN_TYPE_INT64, &[number]),
            Value::Integers(numbers) => self.set_array(name, CUDNN_TYPE_INT64, numbers),
            Value::Single(number) => self.set_array(name, CUDNN_TYPE_FLOAT, &[number]),
            Value::Double(number) => self.set_array(name, CUDNN_TYPE_DOUBLE, &[number]),
            Value::Enum(tag, code) => self.set_array(name, tag, &[code]),
            Value::Addresses(addresses) => self.set_array(name, CUDNN_TYPE_VOID_PTR, addresses),
            Value::Child(child) => self.set(name, Value::Children(std::slice::from_ref(child))),
            Value::Children(children) => {
                self.children.extend_from_slice(children);
                self.set_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &handles(children))
            }
        }
    }

    fn set_array<T>(&self, name: i32, tag: i32, values: &[T]) -> Result<()> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: `set` pairs each tag with its C type, and cuDNN copies the values.
        unsafe { call!(self.library, cudnnBackendSetAttribute(self.handle, name, tag, count, values)) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the descriptor is destroyed once, and before its children.
        unsafe { (self.library.cudnnBackendDestroyDescriptor)(self.handle) };
    }
}

fn handles(descriptors: &[Descriptor]) -> Vec<Handle> {
    descriptors.iter().map(Descriptor::handle).collect()
}

impl Descriptor {
    /// A finalized descriptor. This is where cuDNN validates, and where a plan is compiled.
    pub fn new(library: &Library, kind: i32, attributes: &[(i32, Value<'_>)]) -> Result<Self> {
        let mut owned = Owned::new(library, kind)?;
        attributes.iter().try_for_each(|&(name, value)| owned.set(name, value))?;
        // SAFETY: the descriptor is alive.
        unsafe { call!(library, cudnnBackendFinalize(owned.handle)) }?;
        Ok(Self(Arc::new(owned)))
    }

    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    pub fn integer(&self, name: i32) -> Result<i64> {
        let mut value = 0i64;
        // SAFETY: there is room for one value of the tag's type.
        unsafe { self.get(name, CUDNN_TYPE_INT64, 1, (&raw mut value).cast()) }?;
        Ok(value)
    }

    /// Up to `most` values of the C enumeration with this tag.
    pub fn enums(&self, name: i32, tag: i32, most: usize) -> Result<Vec<i32>> {
        let mut values = vec![0i32; most];
        // SAFETY: there is room for `most` values, and C enumerations have 32 bits.
        let count = unsafe { self.get(name, tag, most, values.as_mut_ptr().cast()) }?;
        values.truncate(count);
        Ok(values)
    }

    /// How many descriptors an attribute holds.
    pub fn count(&self, name: i32) -> Result<usize> {
        // SAFETY: nothing is written when no values are asked for.
        unsafe { self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, std::ptr::null_mut()) }
    }

    /// Up to `most` descriptors held by an attribute. cuDNN fills in empty ones that the caller makes and owns.
    pub fn descriptors(&self, name: i32, kind: i32, most: usize) -> Result<Vec<Self>> {
        let empty = |_| {
            let mut owned = Owned::new(&self.0.library, kind)?;
            owned.children.push(self.clone());
            Ok(Self(Arc::new(owned)))
        };
        let mut found = (0..most).map(empty).collect::<Result<Vec<_>>>()?;
        // SAFETY: the list holds `most` live descriptors.
        let count =
            unsafe { self.get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, handles(&found).as_mut_ptr().cast()) }?;
        found.truncate(count);
        Ok(found)
    }

    /// # Safety
    /// `values` must have room for `most` values of the tag's type.
    unsafe fn get(&self, name: i32, tag: i32, most: usize, values: *mut c_void) -> Result<usize> {
        let (library, mut count) = (&self.0.library, 0);
        // SAFETY: passed on to the caller.
        unsafe { call!(library, cudnnBackendGetAttribute(self.handle(), name, tag, most as i64, &mut count, values)) }?;
        Ok(count.max(0) as usize)
    }
}
