package vector

// Matrix is rows of float32 that lie Pitch apart.
type Matrix struct {
	Values            []float32
	Rows, Cols, Pitch int
}

func (m Matrix) row(i int) []float32 { return m.Values[i*m.Pitch:][:m.Cols] }

// AddProduct adds scale * left * right to dst. left is [dst.Rows, right.Rows], with no gaps. Each sum is a chain
// of fused multiply-adds, in the order of right's rows. With toBF16 the scaled sum is rounded before it is added.
func AddProduct(dst Matrix, left []float32, right Matrix, scale float32, toBF16 bool) {
	done := addProductVector(dst, left, right, scale, toBF16)
	for r := range dst.Rows {
		values, factors := dst.row(r), left[r*right.Rows:][:right.Rows]
		for c := done; c < dst.Cols; c++ {
			var sum float32
			for k, factor := range factors {
				sum = float32(float64(factor)*float64(right.Values[k*right.Pitch+c]) + float64(sum))
			}
			if sum = float32(sum * scale); toBF16 { // The conversion forbids fusing.
				sum = BF16(sum)
			}
			values[c] += sum
		}
	}
}
