"""The longer parts of the authoring commands' `--help`. `\\b` keeps a paragraph's lines."""

TEST = """
\b
Keys of a file:
  policy     Policy files or folders, relative to it. Default: NAME.yaml.
  schema     Default: schema.sql, if there is one.
  schemas    The watched schemas. Default: public.
  probed     Tables of the schema that stand for those of a probe.
  cases      The cases.

\b
Of a file or a case (the case adds to the file's):
  workflow   Default: chat with intents, or else the policy's first.
  params     The run's params, `now` among them.
  given      Rows by table, inserted in the order written.
  setup      SQL to run after those rows.

\b
Of a case:
  name, calls, reply   The run. It ends `completed`.
  messages   Dialogue that is there from the start.
  intents    Stated when the run ends.
  findings   All that are due, also at refused commits. Each is a rule's
             name, or any of rule, policy, kind, table, key and column.
  approvals  The `approve` rules that must select something.
  verdict    The verdict that is due. Default: any.

\b
Of a call:
  tool, arguments, result
  sql        One transaction or a list, without BEGIN or COMMIT.
  is_error   The call fails. Otherwise an error in its SQL fails the case.
  messages, intents   Said or stated just before it.
  approved   A person has said yes to whatever it needs.
  decision   Due: allowed, blocked, would_block, held or error.

\b
What `policy case` writes besides:
  judged_by  Of a file: the policies in its folder, by name.
  recorded   When the run began. Policies then observe, and the tables'
             triggers and constraints are off.
  expect, ignore     What came with the run.
  commits, refused   A call's row changes, and what was refused.
  recorded_policies, recorded_tables   Stand-ins, used if the folder has no
             policy or there is no table. Your own types become text.
  unsure     Rules left unchecked, for lack of rows or of redacted values.

What an enforcing policy refuses is rolled back, and the case goes on. A rule that cannot be judged
fails the case, unless it says `verdict: error` or `decision: error`. Cases run one at a time, so
they do not try `lock`. If --database has the schema's tables already, their own rows are used and
locked, so give it a copy.
"""

DRAFT = """
\b
In the runs                              In the draft
A table and operation, in every run      expect, with its count
The same in some runs                    allow
A column that always equals a param      where, or computed
A written value that never varies        values
Another updated column                   columns
A timestamp that falls within its run    ignore
The tools that were called               tools, commented out

The draft observes. It has no conditions and no rules across rows: add those under `require`.
"""
