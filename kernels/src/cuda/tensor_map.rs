//! Descriptions of tensors in device memory, from which TMA copies boxes.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUtensorMapDataType, CUtensorMapSwizzle};

use super::driver::{Context, Memory};
use crate::DeviceError;

/// The 16-bit values in a line of a panel: the 128 bytes that are swizzled together.
pub const PANEL_COLUMNS: usize = 64;

/// What a box holds, and how it lies in shared memory.
#[derive(Clone, Copy)]
pub enum Elements {
    /// 16-bit values, in the swizzled panels that `common.cuh` describes.
    Swizzled,
    /// Words of eight bytes, in their own order.
    Words,
}

/// A tensor with three dimensions, of which the first is contiguous.
pub struct Tensor<'a> {
    pub memory: &'a Arc<Memory>,
    /// In bytes.
    pub offset: usize,
    pub elements: Elements,
    pub sizes: [usize; 3],
    /// Of the second and third dimension, in bytes.
    pub strides: [usize; 2],
    /// What one copy takes.
    pub box_sizes: [usize; 3],
}

/// A kernel's argument that describes a tensor.
pub struct TensorMap {
    pub memory: Arc<Memory>,
    pub encoded: [u64; 16],
}

impl TensorMap {
    pub fn new(context: &Context, of: Tensor<'_>) -> Result<Self, DeviceError> {
        let (dtype, element_bytes, swizzle) = match of.elements {
            Elements::Swizzled => (
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                size_of::<u16>(),
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            ),
            Elements::Words => (
                CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT64,
                size_of::<u64>(),
                CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            ),
        };
        let [width, height, depth] = of.sizes;
        let last_line = (height - 1) * of.strides[0] + (depth - 1) * of.strides[1];
        let address = of.memory.at(of.offset, last_line + width * element_bytes);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: `at` has checked the range, and each array has the length that a rank of three asks for.
        context.call("describing a tensor to TMA", || unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                dtype,
                3,
                std::ptr::without_provenance_mut(address as usize),
                of.sizes.map(|size| size as u64).as_ptr(),
                of.strides.map(|stride| stride as u64).as_ptr(),
                of.box_sizes.map(|size| size as u32).as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })?;
        Ok(Self { memory: Arc::clone(of.memory), encoded: map.opaque })
    }
}
