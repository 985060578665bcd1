package kernels

// SparseDevice is a Device that also runs attention over chosen keys, and what chooses and pools those keys.
// Only such a device need know Router.SqrtSoftplus and LimitedSwiGLU.
//
// A list of rows is a matrix of row numbers. A value that is no row's number, such as -1, is passed over.
type SparseDevice interface {
	Device
	// AttendChosen is Attend in which row i of Q sees the rows of K, V and SharedKey that row i of chosen
	// lists, and no others. Length, Window and Chunk are not used. With no key and no sink the result is NaN.
	AttendChosen(dst Heads, a Attention, chosen Matrix)
	// IndexScores scores every key of a sequence for each of its queries. A sequence has length rows of q
	// and dst.Cols rows of keys. The score is the sum over heads h of weights[i, h] * max(0, q[i, h] · key).
	IndexScores(dst Matrix, q Heads, keys, weights Matrix, length int)
	// Pool sets row i of dst to a weighted mean of the rows of values that row i of chosen lists. Each column
	// has its own weights: the softmax over j of gates[chosen[i, j]] + bias[j].
	Pool(dst, values, gates, bias, chosen Matrix)
	// LayerNorm sets each row of x to (x - mean) / sqrt(variance + eps) * weight + bias. Both are [1, Cols].
	LayerNorm(x, weight, bias Matrix, eps float32)
}
