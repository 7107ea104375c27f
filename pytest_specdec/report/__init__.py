"""Tables, figures, HTML and CI exports, all from one Summary."""
