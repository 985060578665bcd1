package kernels

// minTranspose is the shortest side for which tiles beat a plain loop.
const minTranspose = 8

// transpose copies from a matrix that runs along its columns to one that runs along its rows.
func transpose(dst, src matrix) error {
	var staging [tileBytes]byte
	const cols = 64
	rows := tileBytes / cols / dst.dtype.Size()
	for t := range dst.tiles(rows, cols) {
		staged := packed(staging[:], dst.dtype, t.cols, t.rows)
		if err := copyRows(staged, src.part(t).transposed()); err != nil {
			return err
		}
		move(dst.part(t), staged.transposed())
	}
	return nil
}

func moveVector(_, _ matrix) int { return 0 }
