//! The models of the fleet as a whole.

pub mod catalog;
mod key_check;
pub mod lookup;
