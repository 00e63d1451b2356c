pub use plimsoll_protocol::json::*; // RENAME
