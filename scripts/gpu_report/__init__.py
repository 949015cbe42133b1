"""The stages of scripts/gpu-report. They need only the files of a kit from scripts/gpu-kit."""
