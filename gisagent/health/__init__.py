"""The rules that judge a card's health."""
