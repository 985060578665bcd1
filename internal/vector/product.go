package vector

// Product takes rows and columns in multiples of these. Its caller pads the factors.
const (
	ProductRows = 4
	ProductCols = 16
)

// Product sets dst [ProductRows, cols] to left [ProductRows, rank] times right [rank, cols], whose rows
// lie pitch apart. Each sum is a chain of fused multiply-adds, in the order of the rank.
func Product(dst, left, right []float32, pitch int) {
	cols, rank := len(dst)/ProductRows, len(left)/ProductRows
	if productVector(dst, left, right[:(rank-1)*pitch+cols], pitch) {
		return
	}
	clear(dst)
	for i, factor := range left {
		sums := dst[i/rank*cols:][:cols]
		for c, v := range right[i%rank*pitch:][:cols] {
			sums[c] = float32(float64(factor)*float64(v) + float64(sums[c]))
		}
	}
}

// AddScaled adds delta * scale to values. With toBF16 it rounds that product first.
func AddScaled(values, delta []float32, scale float32, toBF16 bool) {
	for i := addScaledVector(values, delta[:len(values)], scale, toBF16); i < len(values); i++ {
		product := float32(delta[i] * scale) // the conversion forbids fusing
		if toBF16 {
			product = BF16(product)
		}
		values[i] += product
	}
}
