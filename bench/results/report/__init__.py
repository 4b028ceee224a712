"""`fab report`: one page that loads nothing, with a view for each of its reader's questions."""
