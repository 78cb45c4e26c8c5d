import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.StringReader;
import java.io.StringWriter;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.postgresql.PGConnection;
import org.postgresql.largeobject.LargeObject;
import org.postgresql.largeobject.LargeObjectManager;

/** Runs calls from bridged_clients.py on pgjdbc. */
public class Bridge {
  private static final int FETCH_SIZE = 7;

  private Connection connection;
  private Savepoint savepoint;

  public static void main(String[] arguments) throws Exception {
    var bridge = new Bridge();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var output = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    for (String line; (line = input.readLine()) != null; ) {
      var fields = List.of(line.split("\t"));
      var reply = new ArrayList<>(List.of("ok"));
      try {
        bridge.call(fields.get(0), fields.subList(1, fields.size()), reply);
      } catch (SQLException error) {
        reply.clear();
        reply.add("error");
        reply.add(Objects.toString(error.getSQLState(), ""));
        reply.add(error.getMessage().replaceAll("\\s", " "));
      }
      output.println(String.join("\t", reply));
    }
  }

  private void call(String verb, List<String> fields, List<String> reply) throws Exception {
    String first = fields.isEmpty() ? null : fields.get(0);
    List<String> rest = fields.stream().skip(1).toList();
    switch (verb) {
      case "connect" -> connection = DriverManager.getConnection(first, rest.get(0), rest.get(1));
      case "close" -> connection.close();
      case "execute" -> execute(first, rest, 0, reply);
      case "stream" -> execute(first, rest, FETCH_SIZE, reply);
      case "execute_many" -> batch(first, rest);
      case "begin" -> connection.setAutoCommit(false);
      case "commit" -> commit();
      case "rollback" -> {
        connection.rollback();
        connection.setAutoCommit(true);
      }
      case "savepoint" -> savepoint = connection.setSavepoint();
      case "rollback_to" -> connection.rollback(savepoint);
      case "serializable" ->
          connection.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE);
      case "is_valid" -> reply.add(String.valueOf(connection.isValid(30)));
      case "copy_in" -> {
        var data = new StringReader(String.join("\n", rest) + "\n");
        extensions().getCopyAPI().copyIn("COPY " + first + " FROM STDIN", data);
      }
      case "copy_out" -> {
        var data = new StringWriter();
        extensions().getCopyAPI().copyOut("COPY " + first + " TO STDOUT", data);
        reply.addAll(data.toString().lines().toList());
      }
      case "write_large_object" -> reply.add(String.valueOf(writeLargeObject(first)));
      case "read_large_object" -> reply.add(readLargeObject(Long.parseLong(first)));
      default -> throw new IllegalArgumentException(verb);
    }
  }

  private PGConnection extensions() throws SQLException {
    return connection.unwrap(PGConnection.class);
  }

  private void execute(String sql, List<String> values, int fetchSize, List<String> reply)
      throws SQLException {
    try (PreparedStatement statement = connection.prepareStatement(sql.replace("$1", "?"))) {
      statement.setFetchSize(fetchSize);
      if (!values.isEmpty()) {
        statement.setInt(1, Integer.parseInt(values.get(0)));
      }
      if (statement.execute()) {
        ResultSet rows = statement.getResultSet();
        while (rows.next()) {
          reply.add(rows.getString(1));
        }
      }
    }
  }

  private void batch(String sql, List<String> values) throws SQLException {
    try (PreparedStatement statement = connection.prepareStatement(sql.replace("$1", "?"))) {
      for (String value : values) {
        statement.setInt(1, Integer.parseInt(value));
        statement.addBatch();
      }
      statement.executeBatch();
    }
  }

  private void commit() throws SQLException {
    try {
      connection.commit();
    } finally {
      connection.setAutoCommit(true);
    }
  }

  private long writeLargeObject(String text) throws SQLException {
    LargeObjectManager manager = extensions().getLargeObjectAPI();
    long oid = manager.createLO();
    try (LargeObject object = manager.open(oid, LargeObjectManager.WRITE)) {
      object.write(text.getBytes(StandardCharsets.UTF_8));
    }
    return oid;
  }

  private String readLargeObject(long oid) throws SQLException {
    try (LargeObject object = extensions().getLargeObjectAPI().open(oid, LargeObjectManager.READ)) {
      return new String(object.read(object.size()), StandardCharsets.UTF_8);
    }
  }
}
