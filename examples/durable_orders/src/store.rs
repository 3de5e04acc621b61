//! Stores the orders in SQLite. Each change is one transaction, so it is atomic across a crash.
//!
//! The database resolves every race: only an unpaid order can be paid or cancelled.

use std::error::Error;
use std::path::Path;

use rusqlite::Connection;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
pub type OrderId = i64;
/// Milliseconds since the Unix epoch. An `Instant` would not be valid in the next process.
pub type UnixMillis = i64;

/// Distinguishes this example's databases from those of other applications.
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"ordr");

const SCHEMA: &str = "
    CREATE TABLE orders (id INTEGER PRIMARY KEY, due INTEGER NOT NULL, state TEXT NOT NULL) STRICT;
    CREATE INDEX unpaid ON orders (due) WHERE state = 'unpaid';

    -- Stands for what a cancellation sets off, such as restocking. It is written in the same
    -- transaction, and so happens exactly once.
    CREATE TABLE cancellations (id INTEGER NOT NULL, at INTEGER NOT NULL) STRICT;
";

pub struct Store(Connection);

impl Store {
    /// Opens or creates a database. Fails without writing if it is corrupt or belongs to another
    /// application.
    pub fn open(path: &Path) -> Result<Self> {
        let checked =
            Connection::open(path).map_err(Into::into).and_then(Self::validate_and_initialize);
        Ok(checked
            .map_err(|error| format!("cannot use {path:?} (the file is unmodified): {error}"))?)
    }

    fn validate_and_initialize(db: Connection) -> Result<Self> {
        // `quick_check` would not detect an order that is missing from the index.
        let integrity_result: String =
            db.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        if integrity_result != "ok" {
            return Err(format!(
                "the database is corrupt: {}",
                integrity_result.replace('\n', " ")
            )
            .into());
        }
        let application_id: i32 = db.query_row("PRAGMA application_id", [], |row| row.get(0))?;
        if application_id == 0 && !db.prepare("SELECT 1 FROM sqlite_schema")?.exists([])? {
            let set_application_id = format!("PRAGMA application_id = {APPLICATION_ID};");
            db.execute_batch(&format!("BEGIN; {set_application_id} {SCHEMA} COMMIT;"))?;
        } else if application_id != APPLICATION_ID {
            return Err(format!(
                "the database belongs to another application: id {application_id}"
            )
            .into());
        }
        Ok(Self(db))
    }

    /// Returns `false` if `id` already exists.
    pub fn place_order(&self, id: OrderId, deadline: UnixMillis) -> Result<bool> {
        let sql = "INSERT INTO orders VALUES (?, ?, 'unpaid') ON CONFLICT DO NOTHING";
        Ok(self.0.execute(sql, [id, deadline])? == 1)
    }

    /// Returns `false` if the order does not exist, is not unpaid, or has reached its deadline.
    pub fn pay_order(&self, id: OrderId, now: UnixMillis) -> Result<bool> {
        let sql = "UPDATE orders SET state = 'paid' WHERE id = ? AND state = 'unpaid' AND due > ?";
        Ok(self.0.execute(sql, [id, now])? == 1)
    }

    /// Cancels up to 1,000 unpaid orders whose deadline is at or before `now`, and returns their
    /// ids.
    pub fn cancel_overdue_batch(&mut self, now: UnixMillis) -> Result<Vec<OrderId>> {
        let sql = "UPDATE orders SET state = 'cancelled' WHERE id IN
            (SELECT id FROM orders WHERE state = 'unpaid' AND due <= ? LIMIT 1000) RETURNING id";
        let transaction = self.0.transaction()?;
        let ids: rusqlite::Result<Vec<_>> =
            transaction.prepare_cached(sql)?.query_map([now], |row| row.get(0))?.collect();
        let ids = ids?;
        for &id in &ids {
            transaction
                .prepare_cached("INSERT INTO cancellations VALUES (?, ?)")?
                .execute([id, now])?;
        }
        transaction.commit()?;
        Ok(ids)
    }

    /// Returns the id and deadline of each unpaid order whose deadline is at or before `end`.
    pub fn list_due_by(&self, end: UnixMillis) -> Result<Vec<(OrderId, UnixMillis)>> {
        let sql = "SELECT id, due FROM orders WHERE state = 'unpaid' AND due <= ?";
        let mut query = self.0.prepare_cached(sql)?;
        let orders = query.query_map([end], |row| row.try_into())?;
        Ok(orders.collect::<rusqlite::Result<_>>()?)
    }

    pub fn count_unpaid(&self) -> Result<i64> {
        let sql = "SELECT count(*) FROM orders WHERE state = 'unpaid'";
        Ok(self.0.query_row(sql, [], |row| row.get(0))?)
    }

    /// Inserts `count` orders with new ids, and deadlines evenly spaced from `now` to `now + span`.
    pub fn insert_sample_orders(
        &mut self,
        count: u32,
        now: UnixMillis,
        span: UnixMillis,
    ) -> Result<()> {
        let transaction = self.0.transaction()?;
        for n in 1..=i64::from(count) {
            let deadline =
                now + (i128::from(span) * i128::from(n) / i128::from(count)) as UnixMillis;
            transaction
                .prepare_cached("INSERT INTO orders VALUES (NULL, ?, 'unpaid')")?
                .execute([deadline])?;
        }
        Ok(transaction.commit()?)
    }
}
