"""From a hospital's native brain MRI to aligned, skull-stripped cases, and back."""
