"""The same two rows, as values, as CSV and as JSON Lines, and the columns that GRPO reads of them."""

from support.data_files import jsonl
from trainer_ext.data.columns import Columns

GRPO = Columns({"answer": "answer"}, [{"prompt"}])
ROWS = [{"prompt": 'Say "é", twice', "answer": "007"}, {"prompt": "NA", "answer": "1,000"}]
CSV = 'prompt,answer\n"Say ""é"", twice",007\nNA,"1,000"\n'
LINES = jsonl(ROWS)
