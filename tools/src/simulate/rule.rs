//! The rules that can be compared: every policy of Plimsoll's, and its peers' rules.

use std::sync::LazyLock;

use clap::ValueEnum;
use clap::builder::PossibleValue;
use plimsoll_routing::{PolicyKind, RouterSettings};
use serde::{Serialize, Serializer};

use super::peers::PeerRule;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    Ours(PolicyKind),
    Peer(PeerRule),
}

impl Rule {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ours(_))
    }
}

impl ValueEnum for Rule {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Rule>> = LazyLock::new(|| {
            let mut policies = PolicyKind::ALL.to_vec();
            policies.sort_by_key(|policy| policy.name());
            let peers = PeerRule::value_variants().iter().copied().map(Rule::Peer);
            policies.into_iter().map(Rule::Ours).chain(peers).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Ours(policy) => {
                let is_default = *policy == RouterSettings::default().policy;
                let help = if is_default { "Plimsoll's default" } else { "Plimsoll's" };
                Some(PossibleValue::new(policy.name()).help(help))
            }
            Self::Peer(rule) => rule.to_possible_value(),
        }
    }
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}
