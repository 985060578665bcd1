package kernels

// SparseDevice is a Device that also runs attention over chosen keys, what chooses and pools those keys, and hyper-connections.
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
	// BestKeys lists in row i of dst, in ascending order, the columns of the dst.Cols highest among the first
	// (i % length + 1) / pool scores of row i. It ends a shorter list in -1. Ties and NaN rank as in Router.
	BestKeys(dst, scores Matrix, length, pool int)
	// Pool sets row i of dst to a weighted mean of the rows of values that row i of chosen lists. Each column
	// has its own weights: the softmax over j of gates[chosen[i, j]] + bias[j].
	Pool(dst, values, gates, bias, chosen Matrix)
	// LayerNorm sets each row of x to (x - mean) / sqrt(variance + eps) * weight + bias. Both are [1, Cols].
	LayerNorm(x, weight, bias Matrix, eps float32)
	// Connect turns each row of x into a token's coefficients, in place.
	Connect(x Matrix, c Connection)
}

// Connection describes a hyper-connection among n streams. A row has n values for reading the streams, and
// then either no more, or n for writing to them and n*n for mixing them. Each is scaled, biased and becomes
//
//	reading  sigmoid + Eps
//	writing  2 * sigmoid
//	mixing   the softmax of its row + Eps, and then balanced by Sinkhorn's algorithm
//
// That divides the columns, and then Iterations - 1 times the rows and the columns, by their sums plus Eps.
type Connection struct {
	// Scales has one value for each part, and Bias one for each column. Both have one row.
	Scales, Bias        Matrix
	Streams, Iterations int
	Eps                 float32
}
