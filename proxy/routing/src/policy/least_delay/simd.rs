//! Every upstream's forecast as a structure of arrays, so that the compiler prices eight at once.

use std::array;

use super::cost::{CostInputs, Demand, Forecast};
use crate::prefix::PrefixMatch;

const LANES: usize = 8;
const FIELDS: usize = size_of::<Forecast>() / size_of::<f32>();

#[derive(Debug, Default)]
pub(super) struct ForecastColumns {
    groups: Vec<[[f32; LANES]; FIELDS]>,
    costs: Vec<[f32; LANES]>,
}

impl ForecastColumns {
    /// Makes room for this many slots, and returns how many there is room for.
    pub fn grow(&mut self, slots: usize) -> usize {
        self.groups.resize(slots.div_ceil(LANES), [[0.0; LANES]; FIELDS]);
        self.costs.resize(self.groups.len(), [0.0; LANES]);
        self.groups.len() * LANES
    }

    pub fn set(&mut self, slot: usize, forecast: Forecast) {
        let fields: [f32; FIELDS] = bytemuck::cast(forecast);
        for (column, field) in self.groups[slot / LANES].iter_mut().zip(fields) {
            column[slot % LANES] = field;
        }
    }

    /// The request's cost on every upstream, with nothing reserved ahead of it.
    pub fn costs(&mut self, inputs: &CostInputs, matches: &[PrefixMatch], now: f32) -> &[f32] {
        let (inputs, matches) = (*inputs, matches.as_chunks::<LANES>().0);
        for ((group, matches), costs) in self.groups.iter().zip(matches).zip(&mut self.costs) {
            price_group(group, matches, &inputs, now, costs);
        }
        self.costs.as_flattened()
    }
}

/// Not inlined, so that the compiler vectorises this loop and not its caller's.
#[inline(never)]
fn price_group(
    group: &[[f32; LANES]; FIELDS],
    matches: &[PrefixMatch; LANES],
    inputs: &CostInputs,
    now: f32,
    costs: &mut [f32; LANES],
) {
    for lane in 0..LANES {
        let forecast: Forecast =
            bytemuck::cast(array::from_fn::<_, FIELDS, _>(|field| group[field][lane]));
        costs[lane] = forecast.cost(inputs, matches[lane], Demand::default(), now);
    }
}
