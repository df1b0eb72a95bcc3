"""Place the optimizer's ops, and wrap them as the strategies ask."""
