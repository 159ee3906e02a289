"""The answers of the page's chooser and of a backend's view. The page only picks among them, and draws them."""
