"""All that is known of Hugging Face models, handed down as plans."""
