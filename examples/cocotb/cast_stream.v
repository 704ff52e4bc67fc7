// f32_to_e4m3fn between two registers, with ready/valid at both ends. Define a BUG_ macro to plant that bug.
module cast_stream (
    input  wire        clk,
    input  wire        rst,
    input  wire        in_valid,
    output wire        in_ready,
    input  wire [31:0] x,
    output reg         out_valid,
    input  wire        out_ready,
    output reg  [ 7:0] code
);
    reg         held_valid;
    reg  [31:0] held;
    wire [ 7:0] cast;
    wire        advance = !out_valid || out_ready;

    f32_to_e4m3fn converter (held, cast);
    assign in_ready = !held_valid || advance;

    always @(posedge clk) begin
        if (in_ready) {held_valid, held} <= {in_valid, x};
        if (advance) {out_valid, code} <= {held_valid, cast};
`ifdef BUG_RESULT_MOVES_IN_A_STALL
        code <= cast;
`endif
        if (rst) {held_valid, out_valid} <= 2'b0;
    end
endmodule
