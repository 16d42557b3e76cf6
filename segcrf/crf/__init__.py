"""The conditional random field: its energy (`energy.py`), its terms (`terms/`), inference and weight fitting."""
