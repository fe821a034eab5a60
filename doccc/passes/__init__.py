"""The mid-end: functions from a program to an equal one. A pass knows loop structure, never an operator."""
