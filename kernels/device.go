package kernels

import "github.com/moeckpt/moeckpt/tensor"

// Device runs the operations of a forward pass on float32 activations.
//
// Operations take effect in the order of the calls, perhaps later. They return no error: the first
// failure (such as no memory) sticks, turns later operations into no-ops, and is returned by Download
// and Sync. Shapes must fit as each operation states; checking them is the caller's job. Any size may
// be zero. Values, NaN included, never make an operation read or write out of range, and a NaN
// reaches the outputs that depend on it. Outputs must not overlap inputs unless stated.
//
// NewWeights, Fill and FreeWeights may be called from any goroutine at any time;
// the other methods from one goroutine at a time.
type Device interface {
	// Name describes the hardware, such as "NVIDIA H100 80GB HBM3".
	Name() string
	// Sync waits for all operations so far.
	Sync() error
	// Close releases the device and everything still allocated on it.
	Close() error

	// NewMatrix returns a matrix of zeros.
	NewMatrix(rows, cols int) Matrix
	// Free releases the memory behind each matrix, once the operations so far have used it.
	// Absent matrices are ignored.
	Free(matrices ...Matrix)
	// Upload sets dst from Rows*Cols row-major values, which may be reused at once.
	Upload(dst Matrix, values []float32)
	// Download waits for the operations so far and returns src's Rows*Cols values, row-major.
	Download(src Matrix) ([]float32, error)

	// NewWeights returns count matrices [out, in] of BF16, F16 or F32, with undefined contents. It never
	// waits for memory: the caller keeps to its budget by bounding the weights that it holds at once.
	NewWeights(dtype tensor.DType, count, out, in int) Weights
	// Fill sets rows [first, first+rows) of w, counted through the whole stack, so that matrix i starts
	// at row i*Out. It calls read once, with a staging buffer for exactly those rows (row-major,
	// little-endian), and returns read's error or the device's. Operations called after Fill has
	// returned see the rows. Many goroutines should fill different bands at once, each of up to
	// FillBytes where they can: that overlaps reading, upload and compute.
	Fill(w Weights, first, rows int, read func(dst []byte) error) error
	// FreeWeights releases w, once the operations so far have used it.
	FreeWeights(w Weights)

	// Linear computes dst [n, Out] = x [n, In] times the transpose of w, a stack of one.
	// For a matrix that comes in bands of rows, dst and the bias are column ranges.
	Linear(dst, x Matrix, w Weights, opt LinearOptions)
	// GroupedLinear is Linear for a run of experts: matrix i of w, and row i of the bias, apply to
	// rows [offsets[i], offsets[i+1]) of x and dst. Other rows of dst stay as they are.
	// offsets is [1, Count+1], a column range of Dispatch.Offsets.
	GroupedLinear(dst, x Matrix, w Weights, offsets Matrix, opt LinearOptions)

	// Route fills dst from logits [tokens, experts], zero experts included.
	Route(dst Routing, logits Matrix, r Router)
	// Sort fills dst from Routing.Experts: pairs are ordered by expert, then token, then slot.
	// A value that is no expert's number counts as expert 0.
	Sort(dst Dispatch, experts Matrix)
	// Gather sets row rows[t,k] of dst to row t of x, times scale[t,k] unless scale is absent.
	// rows is Dispatch.Rows.
	Gather(dst, x, rows, scale Matrix)
	// Scatter adds to row t of dst the sum over k of row rows[t,k] of y, times scale[t,k] unless scale
	// is absent. For a zero expert, first Add its gathered rows to its (zero) rows of y.
	Scatter(dst, y, rows, scale Matrix)

	// Activate sets dst = f(gate) * up, or f(gate) if up is absent. dst may be gate or up.
	Activate(dst, gate, up Matrix, f Activation)
	// Add computes dst += scale * x.
	Add(dst, x Matrix, scale float32)
	// ScaleRows multiplies row i of x by scale[i, 0].
	ScaleRows(x, scale Matrix)
	// Clamp limits x to [-limit, limit].
	Clamp(x Matrix, limit float32)
	// RMSNorm sets each head of dst to x / sqrt(mean(x²) + eps), times weight [1, Width] unless that is
	// absent. dst may be x.
	RMSNorm(dst, x Heads, weight Matrix, eps float32)
	// Rotate applies rotary embedding to the first 2*p columns of each head, in place. cos and sin are
	// [length, p], and row i of x is at position i % length. Pair j is columns (j, j+p), or (2j, 2j+1)
	// if interleaved; (a, b) becomes (a*cos - b*sin, b*cos + a*sin).
	Rotate(x Heads, cos, sin Matrix, interleaved bool)
	// Attend computes causal attention into dst, which has Q's count of heads and V's width.
	Attend(dst Heads, a Attention)

	// Compare sets row i of dst [n, 2] to the sums, over row i, of (got - want)² and of want².
	Compare(dst, want, got Matrix)
}

// FillBytes is the largest band that Device.Fill takes at full speed. Larger ones work.
const FillBytes = 4 << 20

// Matrix is a view of float32 values on a device: element (i, j) is value Offset + i*Stride + j of
// Memory. Indices (of experts, of rows) are held as float32 too, exact up to 2^24.
// The zero Matrix is absent: it stands for an optional argument that is left out.
type Matrix struct {
	Memory         any // the device's own handle; never nil from NewMatrix
	Rows, Cols     int
	Offset, Stride int
}

// Absent reports whether m is the zero Matrix.
func (m Matrix) Absent() bool { return m.Memory == nil }

// RowRange returns the view of n rows from first on. A range of an absent matrix is absent.
func (m Matrix) RowRange(first, n int) Matrix {
	m.Offset, m.Rows = m.Offset+first*m.Stride, n
	return m
}

// ColRange returns the view of n columns from first on. A range of an absent matrix is absent.
func (m Matrix) ColRange(first, n int) Matrix {
	m.Offset, m.Cols = m.Offset+first, n
	return m
}

// Heads returns m as count heads of width columns, side by side. A whole row is Heads(1, m.Cols).
func (m Matrix) Heads(count, width int) Heads {
	return Heads{Matrix: m, Count: count, Width: width, Step: width}
}

// Heads reads each row of a matrix as heads: head h is columns [h*Step, h*Step+Width).
type Heads struct {
	Matrix
	Count, Width, Step int
}

// Part returns the view of n columns of every head, from first on.
func (h Heads) Part(first, n int) Heads {
	h.Matrix, h.Width = h.ColRange(first, h.Cols-first), n
	return h
}

// Weights is a stack of Count row-major matrices [Out, In] on a device, in their stored type.
type Weights struct {
	Memory         any // the device's own handle
	DType          tensor.DType
	Count, Out, In int
}

// LinearOptions are the optional parts of a matrix product.
type LinearOptions struct {
	Bias       Matrix // [Count, Out], added to every row
	Accumulate bool   // add to dst, as for partial sums over tensor ranks
}

// Router says how logits become a choice of experts and their weights. Of equal scores the lower
// expert or group wins, and NaN beats every number, so that it reaches the weights.
type Router struct {
	// Sigmoid scores each logit alone; otherwise scores are the softmax of the row.
	Sigmoid bool
	// SqrtSoftplus scores each logit alone too, as sqrt(log(1 + exp(logit))). It needs a SparseDevice.
	SqrtSoftplus bool
	// ChooseFirst chooses by the logits themselves, and scores only the chosen: a softmax then spans
	// only those.
	ChooseFirst bool
	// SelectionBias [1, experts] is added to the scores for choosing, but not for weighing. Optional.
	SelectionBias Matrix
	// With Groups > 1 the experts form that many equal runs, each scored by the sum of its best two
	// (its only one, in a run of one), and only the best TopGroups runs may be chosen from.
	// They must hold at least k experts.
	Groups, TopGroups int
	// Renormalise divides the chosen weights by their sum plus 1e-20.
	Renormalise bool
	// Scale multiplies the weights last. It has no default: use 1 for none.
	Scale float32
	// Given takes Routing.Experts as the choice (read as Sort reads it), and only scores and weighs.
	Given bool
}

// Routing is a router's output. The caller allocates it, and may upload a choice of its own.
type Routing struct {
	Scores  Matrix // [tokens, experts]: what the choice was made by, selection bias included, unmasked
	Experts Matrix // [tokens, k]: the chosen, best first
	Weights Matrix // [tokens, k]
}

// Dispatch is the order of the (token, slot) pairs once sorted by expert. The caller allocates it.
type Dispatch struct {
	Rows    Matrix // [tokens, k]: the row of each pair among the tokens*k sorted rows
	Offsets Matrix // [1, experts+1]: expert e has rows [Offsets[e], Offsets[e+1])
}

// ActivationKind names a function of the gate g.
type ActivationKind int

// The activation functions.
const (
	SiLU    ActivationKind = iota // g * sigmoid(g); with up, SwiGLU
	GELU                          // the tanh approximation
	Sigmoid                       // as for the gate of a shared expert
	// ClampedSwiGLU needs up: with g = min(gate, Limit) and u = up clamped to [-Limit, Limit],
	// the result is g * sigmoid(Alpha*g) * (u + 1).
	ClampedSwiGLU
	// LimitedSwiGLU is SiLU of that same g, times that same u. It needs a SparseDevice.
	LimitedSwiGLU
	// SquaredReLU is max(g, 0)². It needs a Scanner.
	SquaredReLU
)

// Activation is an activation function with its constants.
type Activation struct {
	Kind         ActivationKind
	Alpha, Limit float32 // for ClampedSwiGLU; LimitedSwiGLU has only the Limit
}

// Attention describes causal attention over sequences of equal length, laid one after another.
type Attention struct {
	// Query head h uses key and value head h / (Q.Count / K.Count).
	Q, K, V Heads
	// SharedKey [rows, Q.Width - K.Width] ends the key of every head, as in latent attention. Optional.
	SharedKey Matrix
	// Sinks [1, Q.Count] is one more logit for each head's softmax, unscaled and with no value. Optional.
	Sinks Matrix
	// Length is the number of tokens in each sequence.
	Length int
	// Position i sees j <= i; with Window > 0 only if i-j < Window; with Chunk > 0 only if
	// i/Chunk == j/Chunk.
	Window, Chunk int
	// Scale multiplies the products of queries and keys.
	Scale float32
}
