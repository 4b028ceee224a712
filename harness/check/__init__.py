"""What keeps a wrong kernel from a figure: guard bands, and the gate's test of itself."""
